//! The one error type.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// What braid's calls return.
pub type Result<T> = std::result::Result<T, Error>;

/// Whose fault an error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system or the NIC refused something.
    System,
    /// A bug in braid.
    Internal,
    /// An argument was null, stale or out of range. Nothing was changed.
    InvalidArgument,
    /// The calls or settings of the two ends do not fit together.
    InvalidUsage,
    /// The peer or the network between failed.
    Remote,
}

/// What went wrong, and whose fault it is. A clone is the same error.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    is_shortage: bool,
    reported: AtomicBool,
}

impl Error {
    /// An error whose text is `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::of(kind, message.to_string(), false)
    }

    fn of(kind: ErrorKind, message: String, is_shortage: bool) -> Self {
        Self(Arc::new(Details {
            kind,
            message,
            is_shortage,
            reported: AtomicBool::new(false),
        }))
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether this machine has run out of something, such as descriptors, ports or queue pairs.
    pub(crate) fn is_shortage(&self) -> bool {
        self.0.is_shortage
    }

    /// The system has refused `step`.
    #[cold]
    pub(crate) fn refused(step: impl fmt::Display, cause: std::io::Error) -> Self {
        let limit = cause.raw_os_error().and_then(crate::shortage::explain);
        let message = format!("cannot {step}: {cause}{}", limit.as_deref().unwrap_or(""));
        Self::of(ErrorKind::System, message, limit.is_some())
    }

    /// Logs the error, unless it or a clone already was: a failed connection repeats its error to
    /// every call.
    #[cold]
    pub fn report(&self) {
        if !self.0.reported.swap(true, Ordering::Relaxed) {
            log::warn!("{self}");
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// `error!(Kind, "format", ...)` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}
pub(crate) use error;

pub(crate) trait Doing<T> {
    /// Names the step in which the system refused.
    fn doing(self, step: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, step: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::refused(step, cause.into()))
    }
}
