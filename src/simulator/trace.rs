//! Prints the log of a replayed run, with the virtual time.

use std::cell::Cell;

use super::world::DAWN;
use crate::clock::Nanos;

thread_local! {
    static NOW: Cell<Nanos> = const { Cell::new(DAWN) };
}

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let millis = (NOW.get() - DAWN) as f64 / 1e6;
        println!("{millis:12.3} ms  {}", record.args());
    }

    fn flush(&self) {}
}

pub fn start() {
    if log::set_logger(&Printer).is_ok() {
        log::set_max_level(log::LevelFilter::Trace);
    }
}

pub fn set_time(now: Nanos) {
    NOW.set(now);
}
