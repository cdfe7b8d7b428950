//! Starts braid's own threads.

use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// The host's signals are for the host's threads, so the new one is born with all of them blocked.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let callers = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = Builder::new().name(name.into()).spawn(run);
    callers.thread_set_mask()?;
    thread
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;

    use super::*;

    #[test]
    fn only_the_new_thread_has_signals_blocked() {
        let is_blocked = || SigSet::thread_get_mask().unwrap().contains(Signal::SIGUSR1);
        SigSet::from(Signal::SIGUSR1).thread_unblock().unwrap();
        let thread = spawn("test", move || assert!(is_blocked()));
        thread.unwrap().join().unwrap();
        assert!(!is_blocked());
    }
}
