//! The collectives that are compared.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Barrier,
    /// The sum of one 8-byte number.
    Allreduce,
}

impl Collective {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Allreduce => "allreduce",
        }
    }
}
