//! Atomic operations, and their one executor: the target's processor.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::region::Part;
use super::wire::Refusal;

/// What is done to each value in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds the operand. Integers wrap round.
    Sum = 0,
    /// Keeps the smaller. A NaN loses to any number.
    Min = 1,
    /// Keeps the larger. A NaN loses to any number.
    Max = 2,
    /// Bitwise and, of integers.
    And = 3,
    /// Bitwise or, of integers.
    Or = 4,
    /// Bitwise exclusive or, of integers.
    Xor = 5,
    /// Changes nothing, and is only for fetching. The operands say how many values are read.
    Read = 6,
    /// Stores the operand.
    Swap = 7,
    /// Stores the operand if the value has the expected bits; see
    /// [`Context::compare_swap`](super::Context::compare_swap).
    CompareSwap = 8,
}

impl Atomic {
    const ALL: [Self; 9] = [
        Self::Sum,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::Read,
        Self::Swap,
        Self::CompareSwap,
    ];

    /// Whether it can be done to values of this type. Other pairs are refused.
    pub fn supports<T: Value>(self) -> bool {
        T::IS_INTEGER || !matches!(self, Self::And | Self::Or | Self::Xor)
    }

    pub(super) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}

/// A type that atomics work on: `i32`, `u32`, `i64`, `u64`, `f32` or `f64`.
pub trait Value: sealed::Number {}

mod sealed {
    pub trait Number:
        Copy + zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable
    {
        /// Its name on the wire.
        const CODE: u8;
        const IS_INTEGER: bool;

        fn from_word(bits: u64) -> Self;
        fn to_word(self) -> u64;
        fn plus(self, other: Self) -> Self;
        fn least(self, other: Self) -> Self;
        fn greatest(self, other: Self) -> Self;
    }
}

macro_rules! values {
    ($($number:ty, $bits:ty, $code:literal, $is_integer:literal, $plus:path;)+) => {$(
        impl Value for $number {}

        impl sealed::Number for $number {
            const CODE: u8 = $code;
            const IS_INTEGER: bool = $is_integer;

            fn from_word(bits: u64) -> Self {
                Self::from_ne_bytes((bits as $bits).to_ne_bytes())
            }

            fn to_word(self) -> u64 {
                <$bits>::from_ne_bytes(self.to_ne_bytes()).into()
            }

            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )+};
}

values! {
    i32, u32, 0, true, i32::wrapping_add;
    u32, u32, 1, true, u32::wrapping_add;
    i64, u64, 2, true, i64::wrapping_add;
    u64, u64, 3, true, u64::wrapping_add;
    f32, u32, 4, false, std::ops::Add::add;
    f64, u64, 5, false, std::ops::Add::add;
}

/// Replaces the value at `address` by what `change` gives, if anything, and returns the old one.
///
/// # Safety
/// The address is aligned for `T`, in host memory that stays valid and that no reference covers.
pub(super) unsafe fn update<T: Value>(address: *mut u8, change: impl Fn(T) -> Option<T>) -> T {
    let change = |bits| change(T::from_word(bits)).map(T::to_word);
    let (Ok(old) | Err(old)) = if size_of::<T>() == 4 {
        // SAFETY: the caller's promise.
        unsafe { AtomicU32::from_ptr(address.cast()) }
            .fetch_update(SeqCst, SeqCst, |old| Some(change(old.into())? as u32))
            .map(u64::from)
            .map_err(u64::from)
    } else {
        // SAFETY: the caller's promise.
        unsafe { AtomicU64::from_ptr(address.cast()) }.fetch_update(SeqCst, SeqCst, change)
    };
    T::from_word(old)
}

/// Carries out a peer's request on all of `target` or none of it, and appends the old values.
/// `body` has the operands and then, for a compare-and-swap, the expected values.
pub(super) fn execute(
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
    } else if target.is_on_gpu() {
        return Err(Refusal::OnGpu);
    } else if !target.address().is_multiple_of(size as u64) {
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
        // SAFETY: it is aligned host memory within the part, whose region lends no reference.
        let before = unsafe { update((target.address() as usize + at) as *mut u8, change) };
        old.extend_from_slice(before.as_bytes());
    }
    Ok(())
}
