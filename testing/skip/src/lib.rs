//! Says why the current test, or a part of it, does not run. `ci/skip` does the same for scripts.

use std::fmt::Display;
use std::io::Write;

/// For a test that has no meaning on this machine, or as it was asked to run.
pub fn inapplicable(reason: impl Display) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    // Unlike `eprintln!`, this gets past the test runner's capture.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// For a test that needs a tool or a right which this machine lacks.
///
/// # Panics
/// Under `CI=true`, where everything is meant to be there.
pub fn lacking(reason: impl Display) {
    let is_ci = std::env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!is_ci, "this test cannot run, and CI skips none: {reason}");
    inapplicable(reason);
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    #[ignore = "the next test runs it"]
    fn without_its_tool() {
        super::lacking("it needs a tool");
    }

    #[test]
    fn a_missing_tool_is_named_and_fails_only_under_ci() {
        for (ci, passes) in [("true", false), ("", true)] {
            let mut test = Command::new(std::env::current_exe().unwrap());
            test.args(["--ignored", "without_its_tool"]).env("CI", ci);
            let output = test.output().unwrap();
            let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert_eq!(output.status.success(), passes, "{said}");
            assert!(said.contains("it needs a tool"), "{said}");
        }
    }
}
