//! The makers whose drivers need something of their own.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Vendor {
    /// mlx4 and mlx5.
    Mellanox,
    /// bnxt_re, whose firmware chooses the UDP source port whatever the flow label.
    Broadcom,
    /// ionic, whose poll can fail once and lose nothing.
    Pensando,
    #[default]
    Other,
}

impl Vendor {
    /// Drivers give their maker's PCI id, but Mellanox's its IEEE one.
    pub fn of(vendor_id: u32) -> Self {
        match vendor_id {
            0x02c9 | 0x15b3 => Self::Mellanox,
            0x14e4 => Self::Broadcom,
            0x1dd8 => Self::Pensando,
            _ => Self::Other,
        }
    }
}
