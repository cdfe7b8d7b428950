//! Loads, stores and atomics.
//!
//! A GPU moves a warp's 128 bytes at once, and NCCL's LL and LL128 protocols trust a flag to vouch
//! for the data just below it. So loads here go downward, by element and then by thread, and stores
//! go upward. x86 keeps each in that order.
//!
//! A kernel's addresses are trusted as a GPU trusts them: a wild one crashes the process.

use std::array;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use anyhow::{Result, ensure};

use super::operands::{Address, Operands};
use super::{Action, Type, unknown};
use crate::memory::reach;
use crate::ptx::frame::{Frame, Slot, Source, Special, WARP_SIZE, downward, upward};

struct Access {
    address: Address,
    is_shared: bool,
    kind: Type,
}

impl Access {
    fn new(opcode: &[&str], address: Address) -> Result<Self> {
        Ok(Self {
            address,
            is_shared: opcode.iter().any(|word| word.starts_with("shared")),
            kind: Type::named(opcode.last().unwrap_or(&""))?,
        })
    }

    /// Each thread's.
    fn places<T>(&self, frame: &Frame) -> [*mut T; WARP_SIZE] {
        let (bases, offset) = (frame.read(&self.address.base), self.address.offset);
        let address = |thread: usize| bases[thread].wrapping_add(offset) as usize;
        let shared = |thread| frame.shared + address(thread) as u32 as usize;
        match self.is_shared {
            true => array::from_fn(|thread| with_exposed_provenance_mut(shared(thread))),
            false => array::from_fn(|thread| reach(address(thread)).cast()),
        }
    }
}

trait Element: Copy + Into<u64> + 'static {
    fn cut(value: u64) -> Self;
}

macro_rules! elements {
    ($($type:ty)*) => {$(
        impl Element for $type {
            fn cut(value: u64) -> Self {
                value as Self
            }
        }
    )*};
}

elements!(u8 u16 u32 u64);

/// Calls the instance of a function that suits an access's element.
macro_rules! by_size {
    ($function:ident($access:ident, $($rest:expr),*)) => {
        match $access.kind.bits {
            8 => $function::<u8>($access, $($rest),*),
            16 => $function::<u16>($access, $($rest),*),
            32 => $function::<u32>($access, $($rest),*),
            _ => $function::<u64>($access, $($rest),*),
        }
    };
}

pub fn action(opcode: &[&str], operands: &mut Operands) -> Result<Action> {
    let has = |words: &[&str]| opcode.iter().any(|word| words.contains(word));
    Ok(match opcode {
        ["ld", ..] => {
            let access = Access::new(opcode, operands.address(1)?)?;
            let is_poll = has(&["volatile", "acquire", "relaxed"]);
            by_size!(load(access, operands.results(0)?, is_poll))
        }
        ["st", ..] => {
            let access = Access::new(opcode, operands.address(0)?)?;
            by_size!(store(access, operands.sources(1)?, !has(&["local"])))
        }
        ["atom", ..] => atomic(opcode, true, operands)?,
        ["red", ..] => atomic(opcode, false, operands)?,
        ["cvta", "shared", _] => {
            convert(operands, |shared, offset| shared + (offset & 0xffff_ffff))?
        }
        ["cvta", "to", "shared", _] => convert(operands, |shared, at| at.wrapping_sub(shared))?,
        // Every other state space has the process's own addresses.
        ["cvta", ..] => convert(operands, |_, address| address)?,
        ["fence" | "membar", ..] => Box::new(|_, _| fence(Ordering::SeqCst)),
        _ => return unknown(),
    })
}

fn load<T: Element>(access: Access, results: Vec<Slot>, is_poll: bool) -> Action {
    Box::new(move |frame, threads| {
        let (places, kind) = (access.places::<T>(frame), access.kind);
        for (index, &result) in results.iter().enumerate().rev() {
            let register = frame.register(result);
            downward(threads, |thread| {
                // SAFETY: the kernel's address.
                let value = unsafe { places[thread].add(index).read_volatile() };
                register[thread] = kind.extend(value.into());
            });
        }
        frame.has_polled |= is_poll;
    })
}

fn store<T: Element>(access: Access, values: Vec<Source>, is_seen: bool) -> Action {
    Box::new(move |frame, threads| {
        let places = access.places::<T>(frame);
        for (index, values) in values.iter().enumerate() {
            let values = frame.read(values);
            upward(threads, |thread| {
                // SAFETY: the kernel's address.
                unsafe {
                    places[thread]
                        .add(index)
                        .write_volatile(T::cut(values[thread]))
                }
            });
        }
        frame.has_stored |= is_seen;
    })
}

fn atomic(opcode: &[&str], has_result: bool, operands: &mut Operands) -> Result<Action> {
    let [.., name, kind] = opcode else {
        return unknown();
    };
    let kind = Type::integer(kind)?;
    let combine: fn(Type, u64, u64) -> u64 = match *name {
        "add" => |_, old, new| old.wrapping_add(new),
        "max" => |kind, old, new| kind.rank(old).max(kind.rank(new)) ^ kind.sign,
        _ => return unknown(),
    };
    ensure!(kind.bits >= 32, "it is too narrow");
    let (result, first) = match has_result {
        true => (operands.result(0)?, 1),
        false => (Special::Spare as Slot, 0),
    };
    let access = Access::new(opcode, operands.address(first)?)?;
    let value = operands.source(first + 1)?;
    Ok(Box::new(move |frame, threads| {
        let places = access.places::<u64>(frame);
        upward(threads, |thread| {
            let (value, order) = (frame.read(&value)[thread], Ordering::SeqCst);
            let update = |old| combine(kind, old, value);
            // SAFETY: the kernel's address.
            let old = unsafe {
                match kind.bits {
                    32 => AtomicU32::from_ptr(places[thread].cast())
                        .update(order, order, |old| update(old.into()) as u32)
                        .into(),
                    _ => AtomicU64::from_ptr(places[thread]).update(order, order, update),
                }
            };
            frame.register(result)[thread] = old;
        });
        frame.has_stored = true;
    }))
}

/// `function` gets the address of the block's shared memory, and the one to convert.
fn convert(
    operands: &mut Operands,
    function: impl Fn(u64, u64) -> u64 + 'static,
) -> Result<Action> {
    let (result, Address { base, offset }) = (operands.result(0)?, operands.address(1)?);
    Ok(Box::new(move |frame, threads| {
        let convert = |address: u64| function(frame.shared as u64, address.wrapping_add(offset));
        frame.write(result, threads, &frame.read(&base).map(convert));
    }))
}
