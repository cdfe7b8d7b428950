//! UCX's one-sided operations over TCP, by `ucx_perftest`.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::OneSided;
use super::output::printed;
use crate::contender::Contender;
use crate::peer::{OUTSTANDING, Settings};

const PORT: u16 = 13337;
const TIME_LIMIT_SECONDS: u32 = 60;

/// It takes a count and not a time, so one is worked out for this rate.
const ASSUMED_BYTES_PER_SECOND: f64 = 4e9;
/// A smaller operation takes as long.
const SMALLEST: usize = 32 << 10;

/// In MB/s. The server listens on every address, so the contender must have a namespace.
pub fn bandwidth(
    contender: &Contender,
    operation: OneSided,
    settings: Settings,
    size: usize,
    time: Duration,
) -> Result<f64> {
    ensure!(contender.network.is_some(), "this needs a namespace");
    let perftest = || -> Result<Command> {
        let mut command = contender.on_loopback(Command::new("ucx_perftest"))?;
        command.envs([("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")]);
        command.args(["-p", &PORT.to_string()]);
        // SAFETY: alarm is safe to call between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::alarm(TIME_LIMIT_SECONDS);
                Ok(())
            });
        }
        Ok(command)
    };
    let server = perftest()?.stdout(Stdio::null()).spawn();
    let mut server = Server(server.context("this needs UCX (Debian: apt-get install ucx-utils)")?);
    server.wait_until_listening()?;

    let count = (time.as_secs_f64() * ASSUMED_BYTES_PER_SECOND) as usize / size.max(SMALLEST) + 1;
    let mut client = perftest()?;
    client.args(["127.0.0.1", "-t", operation.name_in_ucx(), "-f", "-v"]);
    for (flag, value) in [("-s", size), ("-n", count), ("-w", count / 5 + 1)] {
        client.args([flag, &value.to_string()]);
    }
    for (_, limit) in settings.iter().filter(|(name, _)| *name == OUTSTANDING) {
        client.args(["-O", limit]);
    }
    let table = printed(client)?;
    let rate = operations_per_second(&table);
    Ok(rate.with_context(|| format!("ucx_perftest printed {table:?}"))? * size as f64 / 1e6)
}

fn operations_per_second(table: &str) -> Option<f64> {
    let names = table.lines().find(|line| line.starts_with("iterations,"))?;
    let mut columns = names.split(',').zip(table.lines().last()?.split(','));
    let (_, rate) = columns.find(|(name, _)| *name == "overall_mr")?;
    rate.trim().parse().ok()
}

struct Server(Child);

impl Server {
    fn wait_until_listening(&mut self) -> Result<()> {
        let sockets = format!("/proc/{}/net/tcp", self.0.id());
        let listening = format!(":{PORT:04X} 00000000:0000 0A");
        while !std::fs::read_to_string(&sockets).is_ok_and(|table| table.contains(&listening)) {
            if let Some(status) = self.0.try_wait()? {
                bail!("ucx_perftest's server ended ({status})");
            }
            sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_found_by_its_name() {
        let table = "iterations,avg_bw,overall_mr,avg_mr\n 200,7.00,1000,136\n";
        assert_eq!(operations_per_second(table), Some(1000.0));
        assert_eq!(operations_per_second("connect() failed\n"), None);
    }
}
