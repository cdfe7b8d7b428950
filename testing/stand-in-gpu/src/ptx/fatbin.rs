//! The container in which `nvcc` stores device code: groups of entries, one for each architecture.

use anyhow::{Context, Result, ensure};
use zerocopy::FromBytes;
use zerocopy::little_endian::{U16, U32, U64};

const MAGIC: u32 = 0xba55_ed50;
const KIND_PTX: u16 = 1;
const FLAG_LZ4: u64 = 0x2000;
/// The most that LZ4 can make of a byte.
const LZ4_RATIO: usize = 255;

#[derive(FromBytes)]
#[repr(C)]
struct Group {
    magic: U32,
    _version: U16,
    header_size: U16,
    size: U64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    kind: U16,
    _version: U16,
    header_size: U32,
    size: U64,
    packed_size: U32,
    _target: [u8; 20],
    flags: U64,
    _unknown: U64,
    unpacked_size: U64,
}

/// One source file's PTX. A wheel has 150 MB in all, so it stays packed until it is needed.
pub struct Module {
    packed: &'static [u8],
    size: usize,
}

impl Module {
    /// Unpacks it into `room`, which grows as needed.
    pub fn text<'a>(&self, room: &'a mut Vec<u8>) -> Result<&'a str> {
        room.resize(room.len().max(self.size), 0);
        let size = lz4_flex::block::decompress_into(self.packed, room).context("unpacking PTX")?;
        Ok(std::str::from_utf8(&room[..size])?)
    }

    #[cfg(test)]
    pub fn pack(text: &str) -> Self {
        Self {
            packed: lz4_flex::block::compress(text.as_bytes()).leak(),
            size: text.len(),
        }
    }
}

pub fn modules(mut section: &'static [u8]) -> Result<Vec<Module>> {
    let mut modules = Vec::new();
    while let Ok((group, _)) = Group::read_from_prefix(section) {
        if group.magic != MAGIC {
            // Padding between groups.
            section = &section[8..];
            continue;
        }
        let mut entries = take(&mut section, group.header_size.into(), group.size)?;
        while let Ok((entry, _)) = Entry::read_from_prefix(entries) {
            let body = take(&mut entries, entry.header_size.get() as usize, entry.size)?;
            if entry.kind == KIND_PTX {
                ensure!(entry.flags & FLAG_LZ4 != 0, "the PTX is not packed by LZ4");
                let packed = body.get(..entry.packed_size.get() as usize);
                let size = entry.unpacked_size.get() as usize;
                let packed = packed.filter(|packed| size <= packed.len() * LZ4_RATIO);
                let packed = packed.context("an entry of the fatbin has impossible sizes")?;
                modules.push(Module { packed, size });
            }
        }
    }
    ensure!(!modules.is_empty(), "the library has no PTX");
    Ok(modules)
}

/// Moves past a header and the body after it, which it returns.
fn take<'a>(bytes: &mut &'a [u8], header: usize, body: U64) -> Result<&'a [u8]> {
    let header = bytes
        .split_off(..header)
        .filter(|header| !header.is_empty());
    let body = header.and_then(|_| bytes.split_off(..body.get() as usize));
    body.context("the fatbin is cut short")
}
