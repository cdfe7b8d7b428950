//! The one-sided operations that are compared.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OneSided {
    Put,
    Get,
    /// Fetch-and-add on 8 bytes.
    Atomic,
}

impl OneSided {
    pub fn name(self) -> &'static str {
        match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
        }
    }

    pub(super) fn name_in_ucx(self) -> &'static str {
        match self {
            Self::Put => "ucp_put_bw",
            Self::Get => "ucp_get",
            Self::Atomic => "ucp_fadd",
        }
    }
}
