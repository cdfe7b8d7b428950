//! Starting, directing and ending two ranks.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::{Carrier, Order, Reply, write_line};
use crate::measure::{Flood, GpuChoice, Latency, Role, Work};

/// After one rank reports an error, how long the other has to turn out dead, and so the cause.
const DEATH_NOTICE: Duration = Duration::from_millis(200);

/// A rank's number and its reply; `None` once it has gone.
type Event = (usize, Option<Reply>);

/// Two connected ranks on this machine. They are killed when this is dropped, and when the thread
/// that started them ends for any reason.
pub struct Pair {
    ranks: Ranks,
    carrier: Carrier,
}

impl Pair {
    /// Each `command` must end up in [`super::serve`]. Any step fails once neither rank has made
    /// progress for `timeout`.
    pub fn start(command: impl Fn() -> Command, device: i32, timeout: Duration) -> Result<Self> {
        let (reporter, events) = mpsc::channel();
        let mut ranks = Ranks {
            ranks: [
                Rank::spawn(0, command(), reporter.clone())?,
                Rank::spawn(1, command(), reporter)?,
            ],
            events,
            timeout,
        };
        let [
            Reply::Listening { handle: first },
            Reply::Listening { handle: second },
        ] = ranks.ask([(); 2].map(|()| Order::Listen { device }))?
        else {
            bail!("the ranks did not listen");
        };
        let orders = [(Role::Leader, second), (Role::Follower, first)]
            .map(|(role, handle)| Order::Connect { role, handle });
        let [Reply::Connected(carrier), _] = ranks.ask(orders).context("connecting")? else {
            bail!("the ranks did not connect");
        };
        Ok(Self { ranks, carrier })
    }

    pub fn carrier(&self) -> &Carrier {
        &self.carrier
    }

    /// Moves each rank's messages out of host memory, and returns what each says of its own.
    pub fn use_memory(&mut self, choices: [Option<GpuChoice>; 2]) -> Result<[String; 2]> {
        match self.ranks.ask(choices.map(Order::UseMemory))? {
            [Reply::UsingMemory(first), Reply::UsingMemory(second)] => Ok([first, second]),
            _ => bail!("the ranks did not choose their memory"),
        }
    }

    /// Streams messages from rank 0 to rank 1.
    pub fn flood(&mut self, work: Work) -> Result<Flood> {
        let [Reply::Flooded(sent), Reply::Flooded(received)] =
            self.ranks.ask([work; 2].map(Order::Flood))?
        else {
            bail!("the ranks did not flood");
        };
        ensure!(
            sent.messages == received.messages,
            "{} messages were sent but {} arrived",
            sent.messages,
            received.messages
        );
        // A send can be done before it has arrived, and either rank may start its clock late.
        let elapsed = sent.elapsed.max(received.elapsed);
        // The receiver's lane counts are whole; the sender's may still await acknowledgements.
        Ok(Flood {
            elapsed,
            ..received
        })
    }

    pub fn ping_pong(&mut self, work: Work) -> Result<Latency> {
        match self.ranks.ask([work; 2].map(Order::PingPong))? {
            [Reply::Bounced(Some(latency)), _] => Ok(latency),
            _ => bail!("the ranks did not ping-pong"),
        }
    }

    /// Closes the connections in good order.
    pub fn close(mut self) -> Result<()> {
        let replies = self.ranks.ask([Order::Close, Order::Close]);
        replies.map(drop).context("closing")
    }
}

struct Ranks {
    ranks: [Rank; 2],
    events: Receiver<Event>,
    timeout: Duration,
}

impl Ranks {
    fn ask(&mut self, orders: [Order; 2]) -> Result<[Reply; 2]> {
        for (rank, order) in self.ranks.iter().zip(&orders) {
            // If the rank has gone, its last event says why.
            let _ = write_line(&rank.socket, order);
        }
        let mut replies = [None, None];
        loop {
            let Ok((rank, event)) = self.events.recv_timeout(self.timeout) else {
                bail!("timed out: no progress for {:?}", self.timeout);
            };
            match event {
                Some(Reply::Progress) => {}
                Some(Reply::Failed(error)) => return Err(self.cause(rank, &error)),
                Some(reply) => replies[rank] = Some(reply),
                None if matches!(replies[rank], Some(Reply::Closed)) => {}
                None => return Err(self.death(rank)),
            }
            if let [Some(first), Some(second)] = replies {
                return Ok([first, second]);
            }
        }
    }

    fn cause(&mut self, failed: usize, error: &str) -> Error {
        while let Ok((rank, event)) = self.events.recv_timeout(DEATH_NOTICE) {
            match event {
                None if rank != failed => return self.death(rank),
                None => {}
                Some(Reply::Failed(same)) if same == error => return anyhow!(same),
                Some(Reply::Failed(other)) => {
                    return anyhow!("rank {failed}: {error}; rank {rank}: {other}");
                }
                Some(_) => {}
            }
        }
        anyhow!("rank {failed}: {error}")
    }

    fn death(&mut self, rank: usize) -> Error {
        match self.ranks[rank].reap() {
            Ok(status) => anyhow!("rank {rank} died ({status})"),
            Err(error) => anyhow!("rank {rank} is lost: {error}"),
        }
    }
}

struct Rank {
    process: Child,
    socket: UnixStream,
}

impl Rank {
    fn spawn(number: usize, mut command: Command, reporter: Sender<Event>) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let replies = BufReader::new(socket.try_clone()?);
        // Whatever a plugin prints must stay out of the results.
        command.stdin(OwnedFd::from(theirs)).stdout(io::stderr());
        // SAFETY: prctl is safe to call between fork and exec.
        unsafe {
            command.pre_exec(
                || match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                },
            );
        }
        let process = command
            .spawn()
            .with_context(|| format!("starting rank {number}"))?;
        thread::spawn(move || {
            let replies = replies
                .lines()
                .map_while(|line| serde_json::from_str(&line.ok()?).ok());
            for event in replies.map(Some).chain([None]) {
                let _ = reporter.send((number, event));
            }
        });
        Ok(Self { process, socket })
    }

    fn reap(&mut self) -> io::Result<std::process::ExitStatus> {
        self.process.kill()?;
        self.process.wait()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.reap();
    }
}
