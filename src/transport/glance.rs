//! The outcome of a call that deals only with the usual case.

/// What a look found that hoped for one thing.
#[derive(Clone, Copy, Debug)]
pub enum Glance<T> {
    /// That thing, and no other.
    Only(T),
    /// There is nothing yet.
    Nothing,
    /// It is left to a call that can deal with anything, which must follow.
    Unsure,
}

impl<T> Glance<T> {
    /// Changes what was found.
    #[inline]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Glance<U> {
        match self {
            Self::Only(found) => Glance::Only(change(found)),
            Self::Nothing => Glance::Nothing,
            Self::Unsure => Glance::Unsure,
        }
    }
}

/// Gives the value of a glance that found one, and returns any other outcome.
macro_rules! only {
    ($glance:expr) => {
        match $glance {
            Glance::Only(found) => found,
            Glance::Nothing => return Glance::Nothing,
            Glance::Unsure => {
                std::hint::cold_path();
                return Glance::Unsure;
            }
        }
    };
}
pub(crate) use only;

/// As `?`, where a glance is returned.
macro_rules! surely {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => {
                std::hint::cold_path();
                return Glance::Unsure;
            }
        }
    };
}
pub(crate) use surely;
