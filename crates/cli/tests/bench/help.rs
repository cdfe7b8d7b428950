//! Help, completions and the manual page.

use std::fs;

use crate::{BRAID, assert_says, isolated, skipped_without, stdout_of_success};

const COMMANDS: [&str; 9] = [
    "env",
    "bench",
    "report",
    "doctor",
    "shakedown",
    "top",
    "metrics",
    "completions",
    "manual",
];

fn braid(words: &str) -> String {
    stdout_of_success(&mut isolated(BRAID, words))
}

fn flags(text: &str) -> Vec<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    let flags = words.filter(|word| word.starts_with("--") && word.len() > 2);
    flags.collect()
}

#[test]
fn every_command_has_examples_whose_flags_exist() {
    for command in COMMANDS {
        let help = braid(&format!("{command} --help"));
        let (usage, examples) = help.split_once("Examples:").expect(command);
        let call = format!("braid {command}");
        assert_says(examples, &call);
        for (_, example) in examples.lines().filter_map(|line| line.split_once(&call)) {
            for flag in flags(example.split('|').next().unwrap()) {
                assert!(flags(usage).contains(&flag), "{call} has no {flag}");
            }
        }
    }
}

#[test]
fn the_documentation_has_every_flag() {
    let page = include_str!("../../../../docs/tools.md");
    for command in ["bench", "report", "shakedown"] {
        for flag in flags(&braid(&format!("{command} --help"))) {
            let is_told =
                flags(page).contains(&flag) || ["--ntasks-per-node", "--host"].contains(&flag);
            assert!(is_told, "docs/tools.md lacks {flag}");
        }
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let complete = |words: &str| {
        let script = format!(
            "source <(\"$0\" completions bash); COMP_WORDS=({words})
             COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _braid braid \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        stdout_of_success(isolated("bash", "-c").args([&script, BRAID]))
    };
    assert_eq!(complete("braid r"), "report\n");
    assert_eq!(complete("braid bench --dup"), "--duplex\n");
    assert_eq!(complete("braid bench --op a"), "atomic allreduce\n");
    for shell in ["zsh", "Fish"] {
        assert_says(&braid(&format!("completions {shell}")), "first-last");
    }
}

#[test]
fn the_manual_page_covers_every_command() {
    let page = braid("manual");
    for command in COMMANDS {
        assert_says(&page, &format!(".SH \"BRAID {}\"", command.to_uppercase()));
    }
    if skipped_without("groff") {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, page).unwrap();
    let mut groff = isolated("groff", "-man -Tascii -P-cbou -wmac");
    let output = groff.arg(file.path()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let text = String::from_utf8_lossy(&output.stdout);
    assert_says(&text, "braid bench --check --max-size 64M");
}
