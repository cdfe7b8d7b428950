//! Sends the `log` crate's lines to the host's logger.

use std::ffi::CString;

use braid::Inherited;
use braid_abi::Logger;
use braid_abi::log::{ALL, INFO, INIT, NET, WARN};

static HOST: Inherited<Option<Logger>> = Inherited::new(None);

struct ToHost;

pub fn install(logger: Option<Logger>) {
    *HOST.lock() = logger;
    // It fails from the second `init` on, and in a program that has a logger of its own.
    if log::set_logger(&ToHost).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

impl log::Log for ToHost {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let Some(logger) = *HOST.lock() else {
            return;
        };
        let (level, flags) = if record.level() <= log::Level::Warn {
            (WARN, ALL)
        } else {
            (INFO, INIT | NET)
        };
        let c_string = |text: String| CString::new(text.replace('\0', " ")).unwrap_or_default();
        let text = c_string(format!("NET/braid: {}", record.args()));
        let file = c_string(format!("braid/{}", record.file().unwrap_or_default()));
        let line = record.line().unwrap_or(0) as i32;
        // SAFETY: the format takes one string, so a `%` in ours stays text.
        unsafe {
            logger(
                level,
                flags,
                file.as_ptr(),
                line,
                c"%s".as_ptr(),
                text.as_ptr(),
            )
        };
    }

    fn flush(&self) {}
}
