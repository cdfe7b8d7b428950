//! Atomic operations, and the types that they work on.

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
