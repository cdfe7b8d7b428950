//! The logger handed to plugins. It keeps the process's recent lines and can echo them.
//!
//! Stable Rust cannot define a C variadic. braid logs every line as `"%s"` with one string,
//! which is formatted in full; any other format is kept as it stands, without its arguments.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::io::Write;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use braid_abi::Logger;
pub use braid_abi::log::{INFO, WARN};

const LINES_KEPT: usize = 4096;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static ECHO_LEVEL: AtomicI32 = AtomicI32::new(0);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    pub level: c_int,
    pub flags: c_ulong,
    pub text: String,
}

/// Also prints lines to stderr, up to this level: [`WARN`], [`INFO`], or 0 (the default) for none.
pub fn echo(level: c_int) {
    ECHO_LEVEL.store(level, Ordering::Relaxed);
}

/// The most recent lines, oldest first.
pub fn lines() -> Vec<Line> {
    kept().iter().cloned().collect()
}

/// The text of the warnings among [`lines`].
pub fn warnings() -> Vec<String> {
    let warnings = lines().into_iter().filter(|line| line.level == WARN);
    warnings.map(|line| line.text).collect()
}

/// As [`lines`], and forgets them.
pub fn take() -> Vec<Line> {
    kept().drain(..).collect()
}

/// The logger, for calling a table's `init` by hand.
pub fn logger() -> Logger {
    type Fixed =
        unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, *const c_char);
    // SAFETY: Linux's calling conventions pass a variadic pointer where a sixth fixed one goes.
    unsafe { std::mem::transmute::<Fixed, Logger>(record) }
}

fn kept() -> MutexGuard<'static, VecDeque<Line>> {
    LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn record(
    level: c_int,
    flags: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    argument: *const c_char,
) {
    // SAFETY: the format is a C string, and so is the argument of "%s".
    let text = unsafe {
        match crate::ffi::text(format) {
            Some(format) if format == "%s" && !argument.is_null() => {
                CStr::from_ptr(argument).to_string_lossy().into_owned()
            }
            format => format.unwrap_or_default(),
        }
    };
    if level <= ECHO_LEVEL.load(Ordering::Relaxed) {
        let label = if level == WARN { "WARN" } else { "INFO" };
        // One write, so that the lines of several processes do not mix.
        let _ = std::io::stderr().write_all(format!("{label} {text}\n").as_bytes());
    }
    let mut lines = kept();
    if lines.len() == LINES_KEPT {
        lines.pop_front();
    }
    lines.push_back(Line { level, flags, text });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_string_is_formatted_and_other_formats_are_kept_bare() {
        let file = c"file".as_ptr();
        // SAFETY: the arguments match the formats.
        unsafe {
            logger()(WARN, 1, file, 1, c"%s".as_ptr(), c"100% lost".as_ptr());
            logger()(INFO, 16, file, 2, c"lane %d".as_ptr(), 3);
        }
        assert_eq!(warnings(), ["100% lost"]);
        assert_eq!(take()[1].text, "lane %d");
        assert_eq!(lines(), []);
    }
}
