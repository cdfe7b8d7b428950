//! What the doctor says of one machine, and how it ends.

use std::process::Stdio;

use braid::launch::LocalLaunch;
use braid_soft_fabric::{Config, LinkLayer};

use crate::{Report, Soft, assert_says, built_library, doctor};

fn roce(devices: usize) -> Soft {
    let link_layer = LinkLayer::Roce;
    Soft::new(&Config {
        devices,
        link_layer,
        ..Config::default()
    })
}

#[test]
fn a_sound_machine_is_described_and_called_healthy() {
    let soft = roce(2);
    let output = soft
        .doctor("")
        .env("NCCL_BRAID_LANES", " 0x8 ")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in [
        "NCCL would use braid from /",
        "(table v12) Transport verbs, policy adaptive, 8 lanes",
        "soft1 RoCE 100 Gb/s 4096 192.0.2.2 dma-buf in use",
        "GID 3 on soft0, soft1: the first that is routable, RoCE v2, IPv4.",
        "NCCL_BRAID_LANES the environment 8",
        " Healthy",
    ] {
        assert!(text.contains(words), "no {words:?} in: {text}");
    }
}

#[test]
fn settings_are_read_from_the_hosts_file_and_each_mistake_has_a_remedy() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("site.conf");
    std::fs::write(
        &file,
        "NCCL_NET=IB\nNCCL_BRAID_LANES=900\r\nNCCL_BRAID_POLCY=cast\nNCCL_DEBUG=INFO\n",
    )
    .unwrap();
    let report = Report::of(doctor("").env("NCCL_CONF_FILE", &file));
    let [bypassed, bad, misspelt] =
        report.expect(["plugin-bypassed", "bad-setting", "misspelt-setting"]);
    assert_says(bypassed, "site.conf:1, or set NCCL_NET=braid");
    assert_says(bad, "expected 1 to 128");
    assert_says(bad, "site.conf:2");
    assert_says(misspelt, "Did you mean NCCL_BRAID_POLICY?");
    let lenient = Report::of(doctor("--fail-on FAULT").env("NCCL_CONF_FILE", &file));
    assert_eq!(lenient.0["status"], "healthy");
}

#[test]
fn the_library_is_looked_for_by_the_dynamic_loader() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = doctor("--json");
    command
        .env("NCCL_NET_PLUGIN", "braid")
        .env("LD_LIBRARY_PATH", directory.path());
    let report = Report::from_output(&command.output().unwrap());
    // The loader also finds a braid that is installed on this machine.
    match report.0["ranks"][0]["plugin"]["path"].as_str() {
        Some(path) => assert!(
            path.starts_with("/usr/") || path.starts_with("/lib"),
            "{path}"
        ),
        None => assert_says(
            report.expect(["plugin-not-loaded"])[0],
            "to LD_LIBRARY_PATH",
        ),
    }
    let link = directory.path().join("libnccl-net-braid.so");
    std::os::unix::fs::symlink(built_library("libbraid_plugin.so"), &link).unwrap();
    let report = Report::from_output(&command.output().unwrap());
    report.expect([]);
    assert_eq!(
        report.0["ranks"][0]["plugin"]["path"],
        link.to_str().unwrap()
    );
}

#[test]
fn troubles_of_rdma_devices_are_found_without_a_probe() {
    let soft = roce(3);
    soft.fabric.set_port_up(1, false);
    soft.fabric.set_link_layer(2, LinkLayer::InfiniBand);
    soft.fabric.set_locked_memory_limit(Some(8 << 20));
    let report = Report::of(soft.doctor("").env("NCCL_IB_GID_INDEX", "1"));
    let [down, memory, mixed, gid] = report.expect([
        "port-down",
        "locked-memory",
        "mixed-link-layers",
        "bad-setting",
    ]);
    assert_says(down, "/soft1 is down");
    assert_says(memory, "ulimit -l unlimited");
    assert_says(mixed, "InfiniBand (soft2) and RoCE (soft0)");
    assert_says(gid, "is link-local");
}

#[test]
fn falling_back_to_tcp_or_to_nothing_is_a_finding() {
    let soft = roce(1);
    for (name, value, kind, words) in [
        (
            "NCCL_IB_DISABLE",
            "1",
            "using-tcp",
            "although soft0 could carry RDMA",
        ),
        (
            "NCCL_IB_HCA",
            "^soft",
            "using-tcp",
            "NCCL_IB_HCA leaves out soft0",
        ),
        (
            "NCCL_SOCKET_IFNAME",
            "=absent0",
            "no-device",
            "no running IP interface fits",
        ),
    ] {
        assert_says(
            Report::of(soft.doctor("").env(name, value)).expect([kind])[0],
            words,
        );
    }
}

#[test]
fn a_value_cannot_steer_the_terminal() {
    let output = doctor("")
        .env("NCCL_NET", "\x1b[2J\n")
        .env("NCCL_BRAID_\x1b", "1")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        !text.contains('\x1b') && text.contains(r"\u{1b}[2J\n"),
        "{text}"
    );
}

#[test]
fn the_rank_whose_settings_differ_is_named() {
    let launch = LocalLaunch::new(3).unwrap();
    let ranks = ["Even", "cast", " even"]
        .into_iter()
        .enumerate()
        .map(|(rank, policy)| {
            let mut command = doctor("--json --flows 1");
            command
                .envs(launch.environment(rank))
                .env("NCCL_BRAID_POLICY", policy);
            command.stdout(Stdio::piped()).spawn().unwrap()
        });
    let ranks: Vec<_> = ranks.collect();
    let outputs: Vec<_> = ranks
        .into_iter()
        .map(|rank| rank.wait_with_output().unwrap())
        .collect();
    let report = Report::from_output(&outputs[0]);
    let [finding] = report.expect(["settings-differ"]);
    assert_says(
        finding,
        "NCCL_BRAID_POLICY differs between ranks: \"even\" on ranks 0, 2, \"cast\" on rank 1",
    );
    assert_eq!(finding["ranks"], serde_json::json!([1]));
}

#[test]
fn a_run_that_cannot_take_place_has_its_own_status() {
    let launch = LocalLaunch::new(2).unwrap();
    let mut lonely = doctor("--timeout 1s");
    lonely.envs(launch.environment(0));
    for (mut command, words) in [
        (
            lonely,
            "rank 1 of 2 did not join before rank 0's timeout; if every rank is running",
        ),
        (doctor("--root 127.0.0.1"), "--root needs a launcher"),
        (doctor("--flows 17"), "17"),
    ] {
        let output = command.output().unwrap();
        assert_eq!(
            (output.status.code(), output.stdout.len()),
            (Some(2), 0),
            "{output:?}"
        );
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}

#[test]
fn what_the_installed_nccl_loses_is_said_with_its_devices() {
    let (soft, installed) = (roce(2), tempfile::tempdir().unwrap());
    std::fs::write(
        installed.path().join("nvidia_nccl_cu12-2.28.9.dist-info"),
        "",
    )
    .unwrap();
    soft.fabric.set_data_direct(1);
    let mut doctor = soft.doctor("");
    doctor.env("PYTHONPATH", installed.path());
    let report = Report::of(doctor.env("NCCL_COLLNET_ENABLE", "1"));
    let [sharp] = report.expect(["lost-feature"]);
    assert_says(sharp, "SHARP");
    assert!(report.0["findings"].to_string().contains("no GIN"));
    let view = &report.0["ranks"][0]["nccl_view"];
    assert_eq!(view["release"], "2.28.9");
    assert_eq!(view["devices"], serde_json::json!(["soft0", "soft1_dma"]));

    let text = soft.doctor("--release 2.21.5").output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(
        text.contains("NCCL 2.21.5 will see [0] soft0, [1] soft1, and fuse none."),
        "{text}"
    );
}
