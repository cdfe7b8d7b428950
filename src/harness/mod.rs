//! What the fuzz targets and the simulator share: a scripted connection, and checks of its bytes.

pub mod connection;
mod hosts;
pub mod scripts;

use crate::memory::Span;
use crate::proto::FIRST_CREDIT;

/// A number near one at which behaviour changes, which a blind mutation would seldom hit.
pub fn near_edge(edge: u8, offset: u8) -> u64 {
    const EDGES: [u64; 12] = [
        0,
        256,
        4096,
        16 << 10,
        64 << 10,
        128 << 10,
        1 << 31,
        1 << 32,
        1 << 63,
        FIRST_CREDIT as u64,
        FIRST_CREDIT as u64 + 256,
        FIRST_CREDIT as u64 + (64 << 10),
    ];
    EDGES[usize::from(edge) % EDGES.len()].wrapping_add_signed((offset as i8).into())
}

/// A peer's or a user's text goes into logs, where it must stay on its line.
#[track_caller]
pub fn assert_one_line(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}

pub fn copy_of(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len() as usize];
    // SAFETY: `bytes` has that length, and is not otherwise used during the copy.
    unsafe { Span::new(bytes.as_mut_ptr() as u64, span.len()) }.fill_from(span);
    bytes
}
