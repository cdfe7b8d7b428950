//! A child that does not exec, as a data loader's workers do not.

use std::io::{PipeWriter, Read};

use crate::PATIENCE;

/// It keeps what it inherits, and lives on after its work until this is dropped.
pub struct Forked {
    process: libc::pid_t,
    leash: PipeWriter,
}

impl Forked {
    /// `work` says whether it succeeded. It must need no lock that another thread may hold.
    pub fn start(work: impl FnOnce() -> bool) -> Self {
        let (mut reader, leash) = std::io::pipe().unwrap();
        // SAFETY: the child has its own copy of all memory, and never returns.
        unsafe {
            let process = libc::fork();
            if process == 0 {
                drop(leash);
                // A child that hangs is ended, and later than any wait of its parent's.
                libc::alarm(2 * PATIENCE.as_secs() as u32);
                let worked = work();
                let _ = reader.read(&mut [0]);
                libc::exit((!worked).into());
            }
            assert!(process > 0);
            Self { process, leash }
        }
    }

    /// Lets it exit, through the C library's handlers.
    #[track_caller]
    pub fn expect_success(self) {
        drop(self.leash);
        let mut status = -1;
        // SAFETY: the pointer is to a live int.
        let ended = unsafe { libc::waitpid(self.process, &mut status, 0) };
        assert_eq!(
            (ended, status),
            (self.process, 0),
            "the child's wait status"
        );
    }
}
