//! The one executor of atomics: the target's processor.

use crate::endpoint::atomic::{Atomic, Value};
use crate::endpoint::region::Part;
use crate::endpoint::wire::Refusal;

/// Carries out a peer's request on all of `target` or none of it, and appends the old values.
/// `body` has the operands and then, for a compare-and-swap, the expected values.
pub fn execute(
    atomic: Atomic,
    value: u8,
    target: &Part,
    body: &[u8],
    old: &mut Vec<u8>,
) -> Result<(), Refusal> {
    let execute = match value {
        0 => execute_as::<i32>,
        1 => execute_as::<u32>,
        2 => execute_as::<i64>,
        3 => execute_as::<u64>,
        4 => execute_as::<f32>,
        5 => execute_as::<f64>,
        _ => return Err(Refusal::Unsupported),
    };
    execute(atomic, target, body, old)
}

fn execute_as<T: Value>(
    atomic: Atomic,
    target: &Part,
    body: &[u8],
    old: &mut Vec<u8>,
) -> Result<(), Refusal> {
    let size = size_of::<T>();
    let lists = 1 + usize::from(atomic == Atomic::CompareSwap);
    if !atomic.supports::<T>()
        || body.len() != lists * target.length
        || !target.length.is_multiple_of(size)
    {
        return Err(Refusal::Unsupported);
    }
    let memory = target.region.on_host().ok_or(Refusal::OnGpu)?;
    if !target.address().is_multiple_of(size as u64) {
        return Err(Refusal::Misaligned);
    }
    let value_at = |at: usize| T::read_from_prefix(body.get(at..)?).ok().map(|read| read.0);
    for at in (0..target.length).step_by(size) {
        let change = |value: T| {
            let operand = value_at(at)?;
            let (bits, other) = (value.to_word(), operand.to_word());
            match atomic {
                Atomic::Sum => Some(value.plus(operand)),
                Atomic::Min => Some(value.least(operand)),
                Atomic::Max => Some(value.greatest(operand)),
                Atomic::And => Some(T::from_word(bits & other)),
                Atomic::Or => Some(T::from_word(bits | other)),
                Atomic::Xor => Some(T::from_word(bits ^ other)),
                Atomic::Read => None,
                Atomic::Swap => Some(operand),
                Atomic::CompareSwap => {
                    (value_at(target.length + at)?.to_word() == bits).then_some(operand)
                }
            }
        };
        let before = memory.update(target.offset + at, change);
        old.extend_from_slice(before.as_bytes());
    }
    Ok(())
}
