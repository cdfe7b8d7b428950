//! The types that can be reduced, and the built-in operations.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A built-in way to combine numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// For floats, -0 is less than +0, and any NaN makes the result NaN.
    Min,
    /// For floats, +0 is greater than -0, and any NaN makes the result NaN.
    Max,
    /// Integers wrap around.
    Sum,
}

/// What a user's function can reduce: integers of 8 to 64 bits, floats, and arrays of those.
pub trait Element: sealed::Plain {}

/// What a [`Reduction`] applies to: `i32`, `u32`, `i64`, `u64`, `f32` and `f64`.
pub trait Number: Element + sealed::Arithmetic {}

pub(super) mod sealed {
    use super::*;

    pub trait Plain: Copy + FromBytes + IntoBytes + Immutable {
        /// Tells the scalar types apart on the wire.
        const CODE: u8;
    }

    pub trait Arithmetic: Sized {
        fn lesser(self, other: Self) -> Self;
        fn greater(self, other: Self) -> Self;
        fn sum(self, other: Self) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty = $code:literal),+) => {$(
        impl Element for $type {}
        impl sealed::Plain for $type {
            const CODE: u8 = $code;
        }
    )+};
}
elements!(
    i8 = 1,
    u8 = 2,
    i16 = 3,
    u16 = 4,
    i32 = 5,
    u32 = 6,
    i64 = 7,
    u64 = 8,
    f32 = 9,
    f64 = 10
);

impl<T: Element, const N: usize> Element for [T; N] {}
impl<T: Element, const N: usize> sealed::Plain for [T; N] {
    const CODE: u8 = T::CODE;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {}
        impl sealed::Arithmetic for $type {
            #[inline]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }
            #[inline]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
        }
    )+};
}
integers!(i32, u32, i64, u64);

// Processors differ in which NaN and which zero they return, so each result is spelled out.
macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Number for $type {}
        impl sealed::Arithmetic for $type {
            #[inline]
            fn lesser(self, other: Self) -> Self {
                match self.partial_cmp(&other) {
                    Some(std::cmp::Ordering::Less) => self,
                    Some(std::cmp::Ordering::Greater) => other,
                    Some(_) => Self::from_bits(self.to_bits() | other.to_bits()),
                    None => Self::NAN,
                }
            }
            #[inline]
            fn greater(self, other: Self) -> Self {
                match self.partial_cmp(&other) {
                    Some(std::cmp::Ordering::Less) => other,
                    Some(std::cmp::Ordering::Greater) => self,
                    Some(_) => Self::from_bits(self.to_bits() & other.to_bits()),
                    None => Self::NAN,
                }
            }
            #[inline]
            fn sum(self, other: Self) -> Self {
                // On the bits, since the compiler may take any NaN for any other.
                let sum = (self + other).to_bits();
                let is_nan = sum << 1 > Self::INFINITY.to_bits() << 1;
                Self::from_bits(if is_nan { Self::NAN.to_bits() } else { sum })
            }
        }
    )+};
}
floats!(f32, f64);

impl Reduction {
    pub(super) fn apply<T: Number>(self, left: &mut [T], right: &[T]) {
        let pairs = left.iter_mut().zip(right);
        match self {
            Self::Min => pairs.for_each(|(left, &right)| *left = left.lesser(right)),
            Self::Max => pairs.for_each(|(left, &right)| *left = left.greater(right)),
            Self::Sum => pairs.for_each(|(left, &right)| *left = left.sum(right)),
        }
    }
}
