//! The 32 bits with which a piece announces itself.
//!
//! | Bits | Field |
//! | --- | --- |
//! | 0-15 | the credit's number: 8 bits of ring slot, and 8 that expose a stale piece |
//! | 16-18 | the buffer within the receive |
//! | 19-25 | the message's pieces, less one |
//! | 26 | the write went apart, so the length is in the lane's side record |
//! | 27-31 | zero |

use crate::proto::Announcement;

pub const APART: u32 = 1 << 26;
pub const RESERVED: u32 = !0 << 27;

#[inline]
pub fn encode(credit: u32, buffer: u8, pieces: u8) -> u32 {
    u32::from(credit as u16) | u32::from(buffer) << 16 | (u32::from(pieces) - 1) << 19
}

#[inline]
pub fn decode(immediate: u32, length: u32) -> Announcement {
    Announcement {
        credit: immediate as u16,
        buffer: (immediate >> 16 & 7) as usize,
        pieces: (immediate >> 19 & 127) as u8 + 1,
        length,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_fields_do_not_meet() {
        let piece = decode(encode(u32::MAX, 7, 128), 9);
        assert_eq!(
            piece,
            Announcement {
                credit: u16::MAX,
                buffer: 7,
                pieces: 128,
                length: 9
            }
        );
        assert_eq!(encode(u32::MAX, 7, 128) & (APART | RESERVED), 0);
    }
}
