//! Runs a test in a process and on a fabric of its own.

use std::process::Command;

use braid_soft_fabric::{Config, FABRIC_VARIABLE, Fabric};

use crate::device::PATIENCE;

pub const ROLE: &str = "SOFT_FABRIC_TEST_ROLE";

/// This test again, in a new process.
pub fn this_test(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
        ])
        .env(ROLE, role);
    command
}

/// Runs `body` on a fresh fabric, on which it must cause exactly so many violations.
pub fn on_fabric(config: Config, violations: u64, body: impl FnOnce(&Fabric)) {
    const DONE: &str = "the body ran to its end";
    match std::env::var(ROLE).as_deref() {
        Ok("test") => {
            // SAFETY: takes only an integer. It ends a test that blocks for good.
            unsafe { libc::alarm(4 * PATIENCE.as_secs() as u32) };
            body(&Fabric::attach().unwrap());
            println!("{DONE}");
        }
        Ok(role) => crate::peer::peer(role),
        Err(_) => {
            let fabric = Fabric::create(&config).unwrap();
            let output = this_test("test")
                .env(FABRIC_VARIABLE, fabric.file())
                .output()
                .unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                String::from_utf8_lossy(&output.stdout).contains(DONE),
                "{}\n{said}",
                output.status
            );
            assert_eq!(fabric.counters().violations, violations, "{said}");
            assert_eq!(
                said.matches("violation: ").count() as u64,
                violations,
                "{said}"
            );
        }
    }
}
