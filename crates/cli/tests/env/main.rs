//! `braid env` in installed trees, with its output run by real shells.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

const FILE: &str = "libnccl-net-braid.so";
const SHOW: &str = "printenv NCCL_NET_PLUGIN LD_LIBRARY_PATH";

struct Tree {
    root: TempDir,
    braid: PathBuf,
    directory: String,
    library: String,
}

impl Tree {
    fn new(prefix: &str, lib: &str) -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let prefix = root.path().canonicalize().unwrap().join(prefix);
        let (braid, directory) = (prefix.join("bin/braid"), prefix.join(lib));
        fs::create_dir_all(prefix.join("bin")).unwrap();
        fs::create_dir_all(&directory).unwrap();
        // A copy could not be run while another thread's child still held it open for writing.
        fs::hard_link(env!("CARGO_BIN_EXE_braid"), &braid).unwrap();
        let built = std::env::current_exe().unwrap();
        symlink(
            built.with_file_name("libbraid_plugin.so"),
            directory.join(FILE),
        )
        .unwrap();
        let directory = directory.to_str().unwrap().to_owned();
        let library = format!("{directory}/{FILE}");
        Self {
            root,
            braid,
            directory,
            library,
        }
    }

    fn installed() -> Self {
        Self::new("usr", "lib/braid")
    }

    /// The script has the command in `$B`.
    fn shell(&self, shell: &str, script: &str) -> Command {
        let mut command = Command::new(shell);
        command
            .args(["-c", script])
            .env_clear()
            .current_dir(&self.root);
        command
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.root.path());
        command
            .env("B", &self.braid)
            .env("NCCL_SOCKET_IFNAME", "lo");
        command.env("NCCL_BRAID_TRANSPORT", "tcp");
        command.env("LC_ALL", "C.UTF-8");
        command
    }

    fn run(&self, script: &str) -> Output {
        self.shell("sh", script).output().unwrap()
    }

    fn prints(&self, script: &str) -> String {
        stdout(self.run(script))
    }

    fn by_path(&self) -> String {
        format!("{}\n{}\n", self.library, self.directory)
    }

    fn by_name(&self) -> String {
        format!("braid\n{}\n", self.directory)
    }

    fn add_old_nccl(&self) {
        let record = "venv/lib/python3.10/site-packages/nvidia_nccl_cu12-2.20.5.dist-info";
        fs::create_dir_all(self.root.path().join(record)).unwrap();
    }
}

fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn assert_says(text: impl AsRef<[u8]>, part: &str) {
    let text = String::from_utf8_lossy(text.as_ref());
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

#[test]
fn a_path_stays_text_in_every_shell() {
    let tree = Tree::new("a b'c\"d$HOME`e`$(f)\\'g*!\né", "lib/braid");
    let eval = r#"eval "$("$B" env --by-path)""#;
    let source = "$B env --by-path --format FISH | source";
    for (shell, script) in [
        ("sh", eval),
        ("bash", eval),
        ("zsh", eval),
        ("fish", source),
    ] {
        match tree.shell(shell, &format!("{script}; {SHOW}")).output() {
            Ok(output) => assert_eq!(stdout(output), tree.by_path(), "{shell}"),
            Err(cause) if matches!(shell, "zsh" | "fish") => {
                braid_skip::lacking(format_args!("it needs {shell}: {cause}"));
            }
            Err(cause) => panic!("{shell}: {cause}"),
        }
    }
    let conf = tree.run(r#""$B" env --by-path --format conf"#);
    assert_eq!((conf.status.code(), &*conf.stdout), (Some(1), &b""[..]));
}

#[test]
fn the_library_is_found_from_a_link_to_the_command() {
    for lib in ["lib/braid", "lib"] {
        let tree = Tree::new("anywhere", lib);
        let script = format!(r#"ln -s "$B" link; ./link env --by-path -- {SHOW}"#);
        assert_eq!(tree.prints(&script), tree.by_path());
    }
}

#[test]
fn the_search_path_gets_the_directory_first_and_once_and_no_empty_item() {
    let tree = Tree::installed();
    let ours = &tree.directory;
    for (before, rest) in [
        ("", ""),
        (":/a::/b:", ":/a:/b"),
        (&format!("/a:{ours}"), ":/a"),
    ] {
        let script = r#"eval "$("$B" env)"; eval "$("$B" env)"; printenv LD_LIBRARY_PATH"#;
        let output = tree
            .shell("sh", script)
            .env("LD_LIBRARY_PATH", before)
            .output();
        assert_eq!(stdout(output.unwrap()), format!("{ours}{rest}\n"));
    }
}

#[test]
fn only_strict_forbids_other_transports() {
    let tree = Tree::installed();
    let loose = format!(
        "NCCL_NET_PLUGIN={}\nNCCL_NET_PLUGIN_REF_COUNT=1\n",
        tree.library
    );
    let conf = r#"NCCL_NET=IB "$B" env --by-path --format conf"#;
    let output = tree.run(conf);
    assert_says(&output.stderr, "NCCL_NET=\"IB\" makes jobs pass over braid");
    assert_eq!(stdout(output), loose);
    assert_eq!(
        tree.prints(&format!("{conf} --strict")),
        loose + "NCCL_NET=braid\n"
    );
}

#[test]
fn a_host_that_takes_no_path_gets_the_name() {
    let tree = Tree::installed();
    tree.add_old_nccl();
    let with = |flag| tree.prints(&format!(r#"VIRTUAL_ENV=venv "$B" env {flag} -- {SHOW}"#));
    assert_eq!(with(""), tree.by_name());
    assert_eq!(with("--by-path"), tree.by_path());
    let asked = tree.run(r#""$B" env --by-name --format conf"#);
    assert_says(
        &asked.stderr,
        &format!("need {} on LD_LIBRARY_PATH", tree.directory),
    );
    assert_says(stdout(asked), "NCCL_NET_PLUGIN=braid\n");
}

#[test]
fn a_path_that_hosts_would_cut_is_given_by_name_or_refused() {
    for prefix in ["a,b", &"long".repeat(60)] {
        let tree = Tree::new(prefix, "lib/braid");
        assert_eq!(
            tree.prints(&format!(r#""$B" env -- {SHOW}"#)),
            tree.by_name()
        );
    }
    for (prefix, flag, cause) in [
        ("a,b", "--by-path", "at its comma"),
        ("a:b", "--by-name", "has a colon"),
        ("a,b:c", "", "comma, and LD_LIBRARY_PATH cannot"),
        ("$ORIGIN", "", "would replace $ORIGIN"),
    ] {
        let output = Tree::new(prefix, "lib/braid").run(&format!(r#""$B" env {flag}"#));
        assert_eq!(output.status.code(), Some(1));
        assert_says(output.stderr, cause);
    }
}

#[test]
fn a_failure_shows_through_eval_and_leaves_a_strict_job_strict() {
    let tree = Tree::new("cargo", "elsewhere");
    for (flags, cause) in [
        ("", "`cargo install` gives only the command"),
        ("--library absent", "absent is no file"),
        ("--by-nmae", "--by-nmae"),
        ("--libary /etc/braid.conf", "--libary"),
    ] {
        let output = tree.run(&format!(
            r#"eval "$("$B" env --strict {flags})"; echo $? $NCCL_NET"#
        ));
        assert_says(&output.stderr, cause);
        assert_eq!(stdout(output), "1 braid\n");
    }
    let output = tree.run(r#""$B" env -- echo started"#);
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b""[..]));
    let named = format!(r#""$B" env --by-path --library cargo/elsewhere -- {SHOW}"#);
    assert_eq!(tree.prints(&named), tree.by_path());
}

#[test]
fn a_command_keeps_its_arguments_and_its_status() {
    let tree = Tree::installed();
    let output = tree.run(r#""$B" env -- sh -c 'echo "$@"; exit 7' sh --strict 'a  b'"#);
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(output.stdout, b"--strict a  b\n");
    assert_says(
        tree.run(r#""$B" env -- ./absent"#).stderr,
        "running \"./absent\"",
    );
}

#[test]
fn the_doctor_recommends_it_and_accepts_what_it_sets() {
    let tree = Tree::installed();
    tree.add_old_nccl();
    let report = |before: &str| {
        let script = format!(r#"export VIRTUAL_ENV=venv; {before} "$B" doctor --for nccl --json"#);
        String::from_utf8(tree.run(&script).stdout).unwrap()
    };
    assert_says(report(""), "$(braid env)");
    assert_says(report(r#""$B" env --by-path --"#), "$(braid env --by-name)");
    let set_up = report(r#""$B" env --strict --"#);
    assert_says(&set_up, &tree.library);
    assert!(!set_up.contains("plugin-not-loaded"), "{set_up}");
    assert!(!set_up.contains("REF_COUNT"), "{set_up}");
}

#[test]
fn the_benchmark_of_an_installed_command_loads_the_installed_library() {
    let bench = r#""$B" bench --check --min-size 1K --max-size 1K --duration 10ms"#;
    let tree = Tree::installed();
    fs::remove_file(&tree.library).unwrap();
    assert_says(tree.run(bench).stderr, &tree.library);
    fs::write(&tree.library, "damaged").unwrap();
    let output = tree.run(bench);
    assert!(!output.status.success());
    assert_says(output.stderr, &tree.library);
    tree.prints(&format!("{bench} --plugin built-in && {bench} --op put"));

    let tree = Tree::installed();
    assert_says(tree.prints(bench), &format!("library: {}\n", tree.library));
    assert!(!Tree::new("build", "lib").prints(bench).contains("library:"));
}
