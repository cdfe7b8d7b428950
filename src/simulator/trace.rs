//! Prints the log of a replayed run, with the virtual time.

use super::world::DAWN;
use crate::clock;

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let millis = clock::now().saturating_sub(DAWN) as f64 / 1e6;
        println!("{millis:12.3} ms  {}", record.args());
    }

    fn flush(&self) {}
}

pub fn start() {
    if log::set_logger(&Printer).is_ok() {
        log::set_max_level(log::LevelFilter::Trace);
    }
}
