//! Machines that several ranks share, each with its own network, mounts and host name.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use braid_faults::Cluster;

pub struct Hosts {
    pub cluster: Cluster,
    /// Each keeps a machine's namespaces until its input closes.
    holders: Vec<Child>,
    has_own_pids: bool,
}

impl Hosts {
    pub fn new(count: usize, has_own_pids: bool) -> Result<Self> {
        let mut hosts = Self {
            cluster: Cluster::new(count)?,
            holders: Vec::new(),
            has_own_pids,
        };
        for number in 0..count {
            let mut unshare = Command::new("unshare");
            unshare.args(["--uts", "--mount"]);
            if has_own_pids {
                unshare.args(["--pid", "--fork", "--mount-proc"]);
            }
            let script = format!(
                "echo {} >/proc/sys/kernel/hostname; mount -t tmpfs own /var/tmp; mount -t tmpfs own /dev/shm; echo ready; exec cat",
                Self::name(number)
            );
            hosts
                .cluster
                .enter(number, unshare.args(["sh", "-ec", &script]))?;
            let mut holder = unshare
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let said = holder
                .stdout
                .take()
                .and_then(|out| BufReader::new(out).lines().next());
            hosts.holders.push(holder);
            ensure!(said.is_some(), "a machine cannot be made");
        }
        Ok(hosts)
    }

    pub fn name(number: usize) -> String {
        format!("node{number}")
    }

    pub fn command(&self, host: usize, program: &Path) -> Command {
        let (mut nsenter, holder) = (Command::new("nsenter"), self.holders[host].id());
        nsenter.args(["--net", "--uts", "--mount", "--target", &holder.to_string()]);
        if self.has_own_pids {
            nsenter.arg(format!("--pid=/proc/{holder}/ns/pid_for_children"));
        }
        nsenter.arg(program);
        nsenter
    }

    /// Of the program that [`Self::command`] has started, which under its own pids is a child.
    pub fn program_of(&self, pid: u32) -> Result<u32> {
        match self.has_own_pids {
            true => Ok(
                std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))?
                    .trim()
                    .parse()?,
            ),
            false => Ok(pid),
        }
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Waiting closes its input.
        self.holders
            .iter_mut()
            .for_each(|holder| drop(holder.wait()));
    }
}
