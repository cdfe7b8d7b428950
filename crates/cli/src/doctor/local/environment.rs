//! The variables that a plugin would see: the process's own, then those of the host's files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Host;
use crate::doctor::finding::{Finding, Kind, Severity};

const LARGEST_FILE: u64 = 1 << 20;
/// A finding takes a hundred times the memory of a short line, and rank 0 gathers them all.
const MAX_FINDINGS_PER_FILE: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Given {
    /// Untrimmed, as the host has it.
    pub text: String,
    pub source: String,
}

pub struct Environment(BTreeMap<String, Given>);

impl Environment {
    pub fn new(
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let given = variables.into_iter().map(|(name, text)| {
            let (text, source) = (text.into(), "the environment".into());
            (name.into(), Given { text, source })
        });
        Self(given.collect())
    }

    pub fn of_this_process(host: Host) -> (Self, Vec<Finding>) {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let mut environment =
            Self::new(std::env::vars_os().map(|(name, text)| (lossy(name), lossy(text))));
        // The host asks the user database, not HOME.
        let user = nix::unistd::User::from_uid(nix::unistd::getuid());
        let home = user.ok().flatten().map(|user| user.dir);
        let findings = environment.load_files(host, home.as_deref(), Path::new("/etc"));
        (environment, findings)
    }

    fn load_files(&mut self, host: Host, home: Option<&Path>, etc: &Path) -> Vec<Finding> {
        let name = format!("{}.conf", host.stem());
        let named = self.text("NCCL_CONF_FILE").map(PathBuf::from);
        let own = named
            .clone()
            .or(home.map(|home| home.join(format!(".{name}"))));
        let mut findings = Vec::new();
        for file in own.into_iter().chain([etc.join(name)]) {
            match read(&file) {
                Ok(text) => findings.extend(self.load(host, &file, &text)),
                Err(cause)
                    if cause.kind() == ErrorKind::NotFound && Some(&file) != named.as_ref() => {}
                Err(cause) => findings.push(Finding::new(
                    Severity::Warning,
                    Kind::BadSetting,
                    format!("{host} cannot read {}: {cause}", file.display()),
                    "It goes on without those settings. Check the file's path and permissions.",
                )),
            }
        }
        findings
    }

    /// The host splits a line at its first `=`, trims nothing, and keeps a name's first value.
    fn load(&mut self, host: Host, file: &Path, text: &str) -> Vec<Finding> {
        if let Some(cause) = why_unreadable(text) {
            return vec![Finding::new(
                Severity::Warning,
                Kind::BadSetting,
                format!("{host} can read no setting in {}: {cause}", file.display()),
                "Save it as UTF-8, with one NAME=VALUE on each line and Unix line ends.",
            )];
        }
        let mut findings = Vec::new();
        for (line, number) in text.split('\n').zip(1..) {
            let is_comment = line.trim_start().starts_with('#');
            let Some((name, text)) = line.split_once('=').filter(|_| !is_comment) else {
                continue;
            };
            let source = format!("{}:{number}", file.display());
            let meant = name
                .trim_start_matches('\u{feff}')
                .split_whitespace()
                .last()
                .unwrap_or_default();
            let mut complain = |summary: String| {
                if findings.len() == MAX_FINDINGS_PER_FILE {
                    return;
                }
                let remedy =
                    format!("Write the line as {meant}=VALUE, with no `export`, spaces or quotes.");
                findings.push(Finding::new(
                    Severity::Warning,
                    Kind::BadSetting,
                    summary,
                    remedy,
                ));
            };
            if meant != name {
                complain(format!(
                    "{source} has no effect: {host} takes the name to be {name:?}"
                ));
                continue;
            } else if text.starts_with(['"', '\'']) {
                complain(format!(
                    "{source}: {host} keeps the quotes in the value of {name}"
                ));
            }
            let text = text.into();
            self.0.entry(name.into()).or_insert(Given { text, source });
        }
        findings
    }

    /// An empty value counts as unset.
    pub fn get(&self, name: &str) -> Option<&Given> {
        self.0.get(name).filter(|given| !given.text.is_empty())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name).map(|given| given.text.as_str())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

fn why_unreadable(text: &str) -> Option<&'static str> {
    let lines = || text.split(['\n', '\r']).map(str::trim);
    let meant = || lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    if text.chars().take(4).any(|it| it == '\0') {
        Some("it is UTF-16")
    } else if !text.trim_end().contains('\n') && text.trim().contains('\r') && meant().count() > 0 {
        Some("its lines end in carriage returns alone")
    } else if meant().count() > 0 && meant().all(|line| !line.contains('=')) {
        Some("no line has an `=`")
    } else {
        None
    }
}

fn read(file: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?
        .take(LARGEST_FILE)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_nothing_but_bad_lines_gives_few_findings() {
        let mut environment = Environment(BTreeMap::new());
        let text = " =\n".repeat(1000) + "A=1";
        let findings = environment.load(Host::Nccl, Path::new("nccl.conf"), &text);
        assert_eq!(findings.len(), MAX_FINDINGS_PER_FILE);
        assert_eq!(environment.text("A"), Some("1"));
    }

    #[test]
    fn a_file_of_which_the_host_can_read_nothing_is_flagged() {
        let wide = |order: fn(u16) -> [u8; 2], text: &str| {
            let bytes = Vec::from_iter(text.encode_utf16().flat_map(order));
            String::from_utf8_lossy(&bytes).into_owned()
        };
        for (text, said) in [
            (
                wide(u16::to_le_bytes, "\u{feff}A=1\r\nB=2\r\n"),
                Some("UTF-16"),
            ),
            (wide(u16::to_be_bytes, "A=1\n"), Some("UTF-16")),
            ("# ours\rA=1\rB=2\r".into(), Some("carriage returns")),
            ("A: 1\nB 2\n".into(), Some("no line has")),
            ("# nothing yet\r\n\n".into(), None),
            (String::new(), None),
        ] {
            let mut environment = Environment(BTreeMap::new());
            let findings = environment.load(Host::Nccl, Path::new("nccl.conf"), &text);
            assert_eq!(
                (findings.len(), environment.names().count()),
                (said.iter().len(), 0)
            );
            assert!(
                said.is_none_or(|it| findings[0].summary.contains(it)),
                "{findings:?}"
            );
        }
    }

    fn loaded(host: Host, variables: &[(&str, &str)]) -> (Environment, Vec<Finding>) {
        let directory = tempfile::tempdir().unwrap();
        for (file, text) in [
            (".nccl.conf", "A=home\nB=home\r\nB=again\n#C=home\n"),
            ("nccl.conf", "A=etc\nB=etc\nC=etc=1"),
            ("rccl.conf", "export A=1\nB = 2\n  # C=3\nD=\"4\"\nwords\n"),
        ] {
            std::fs::write(directory.path().join(file), text).unwrap();
        }
        let mut environment = Environment::new(variables.iter().copied());
        let findings = environment.load_files(host, Some(directory.path()), directory.path());
        (environment, findings)
    }

    #[test]
    fn the_first_value_wins_and_is_kept_as_typed() {
        let (environment, findings) = loaded(Host::Nccl, &[("A", "own")]);
        assert_eq!(findings, []);
        let texts = ["A", "B", "C"].map(|name| environment.text(name).unwrap());
        assert_eq!(texts, ["own", "home\r", "etc=1"]);
        assert!(
            environment
                .get("B")
                .unwrap()
                .source
                .ends_with("/.nccl.conf:2")
        );
    }

    #[test]
    fn a_named_file_replaces_the_users_own_and_must_exist() {
        let (environment, findings) = loaded(Host::Nccl, &[("NCCL_CONF_FILE", "/no/such.conf")]);
        assert_eq!(environment.text("A"), Some("etc"));
        assert!(
            findings[0]
                .summary
                .starts_with("NCCL cannot read /no/such.conf")
        );
    }

    #[test]
    fn lines_written_for_a_shell_are_flagged() {
        let (environment, findings) = loaded(Host::Rccl, &[]);
        assert!(environment.names().eq(["D"]));
        let said = [
            ":1 has no effect",
            ":2 has no effect",
            ":4: RCCL keeps the quotes",
        ];
        assert_eq!(findings.len(), said.len());
        for (finding, said) in findings.iter().zip(said) {
            assert!(finding.summary.contains(said), "{finding:?}");
        }
    }
}
