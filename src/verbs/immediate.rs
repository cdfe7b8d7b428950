//! The 32 bits with which a piece announces itself.
//!
//! | Bits | Field |
//! | --- | --- |
//! | 0-11 | the credit's number |
//! | 12-14 | the buffer within the receive |
//! | 15 | the payload went apart. This write carries its length, or nothing if that is as last time. |
//! | 16-31 | the message's pieces, or 0 |

use crate::proto::Announcement;

pub const APART: u32 = 1 << 15;

#[inline]
pub fn encode(credit: u32, buffer: u8, pieces: u16) -> u32 {
    u32::from(credit as u16 & Announcement::CREDIT_MASK)
        | u32::from(buffer) << 12
        | u32::from(pieces) << 16
}

#[inline]
pub fn decode(immediate: u32, length: u32) -> Announcement {
    Announcement {
        credit: immediate as u16 & Announcement::CREDIT_MASK,
        buffer: (immediate >> 12 & 7) as usize,
        pieces: (immediate >> 16) as u16,
        length,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_fields_do_not_meet() {
        let immediate = encode(u32::MAX, 7, u16::MAX);
        let piece = Announcement {
            credit: 0xfff,
            buffer: 7,
            pieces: u16::MAX,
            length: 9,
        };
        assert_eq!((decode(immediate, 9), immediate), (piece, !APART));
    }
}
