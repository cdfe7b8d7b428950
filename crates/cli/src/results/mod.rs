//! The results of `braid bench`, and the forms in which they are shown.

pub mod comparison;
pub mod csv;
mod destination;
pub mod footprint;
mod format;
mod load;
pub mod page;
pub mod table;
mod words;

pub use destination::Destination;
pub use format::{
    Drill, FORMAT, PairFigures, Results, Row, Sample, Series, Setup, Timeline, VERSION, median,
};
#[cfg(any(test, feature = "fuzzing"))]
pub use load::parse;
pub use load::{load, starts_like_results};
