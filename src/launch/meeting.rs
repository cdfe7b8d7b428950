//! The calls of a meeting, which are the same on every rank.

use std::fmt;
use std::time::Duration;

use super::Launch;
use super::client::Client;
use super::deadline::Deadline;
use super::server::Server;
use super::wire::{kind, max_contribution};
use crate::error::{Error, Result, error};

/// All ranks of a job, joined through rank 0 over TCP. It serves set-up and reports; the fast
/// collectives are in [`crate::group`].
///
/// Every rank makes the same calls in the same order. A call sleeps until all ranks have made it,
/// or for at most its timeout and about a second; [`Duration::MAX`] is for ever. Any error, a
/// timeout too, ends the meeting on all ranks, and later calls repeat it. There is no thread, so
/// the others hear of a dead rank once rank 0 is in a call.
pub struct Meeting {
    rank: usize,
    size: usize,
    role: Role,
}

enum Role {
    Alone,
    Server(Server),
    Client(Client),
    Over(Error),
}

impl Meeting {
    /// Waits for all ranks. Rank 0 listens at the root address until they have come.
    ///
    /// An error names the ranks that are missing, or that disagree about who they are.
    pub fn join(launch: &Launch, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let role = match (launch.size, launch.rank) {
            (1, _) => Role::Alone,
            (_, 0) => Role::Server(Server::open(launch, deadline)?),
            _ => Role::Client(Client::join(launch, deadline)?),
        };
        Ok(Self {
            rank: launch.rank,
            size: launch.size,
            role,
        })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns what each rank brought, in the order of the ranks. Lengths may differ, up to
    /// [`MAX_CONTRIBUTION`](super::MAX_CONTRIBUTION).
    pub fn all_gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.exchange(kind::ALL_GATHER, mine, timeout)
    }

    /// Like [`all_gather`](Self::all_gather), but the list is empty except on rank 0.
    pub fn gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.exchange(kind::GATHER, mine, timeout)
    }

    /// Rank 0 gives a part for each rank, and each gets its own. The others' `parts` are ignored.
    pub fn scatter(&mut self, parts: &[Vec<u8>], timeout: Duration) -> Result<Vec<u8>> {
        let deadline = Deadline::after(timeout);
        if self.rank == 0 {
            parts.iter().for_each(|part| self.admit(part.len()));
            let (count, size) = (parts.len(), self.size);
            if count != size {
                self.end(error!(
                    InvalidUsage,
                    "rank 0 has {count} parts for {size} ranks"
                ));
            }
        }
        let outcome = match &mut self.role {
            Role::Over(error) => Err(error.clone()),
            Role::Alone => Ok(parts[0].clone()),
            Role::Server(server) => server.scatter(parts, deadline),
            Role::Client(client) => client.await_part(deadline),
        };
        outcome.inspect_err(|error| self.end(error.clone()))
    }

    /// Returns when every rank has called it.
    pub fn barrier(&mut self, timeout: Duration) -> Result<()> {
        self.gather(&[], timeout).map(drop)
    }

    /// Ends the meeting. The call that the other ranks are in, or make next, fails with `reason`.
    pub fn abort(&mut self, reason: &str) {
        self.end(error!(Remote, "rank {} gave up: {reason}", self.rank));
    }

    fn exchange(&mut self, kind: u16, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let deadline = Deadline::after(timeout);
        self.admit(mine.len());
        let outcome = match &mut self.role {
            Role::Over(error) => Err(error.clone()),
            Role::Alone => Ok(vec![mine.to_vec()]),
            Role::Server(server) => server.exchange(kind, mine, deadline),
            Role::Client(client) => client.exchange(kind, mine, deadline),
        };
        outcome.inspect_err(|error| self.end(error.clone()))
    }

    /// Ends the meeting if a part is too long, since the others would wait for it in vain.
    fn admit(&mut self, bytes: usize) {
        let (rank, size, limit) = (self.rank, self.size, max_contribution(self.size));
        if bytes > limit {
            self.end(error!(
                InvalidUsage,
                "rank {rank} brought {bytes} bytes to a meeting of {size} ranks, where the limit is {limit}"
            ));
        }
    }

    fn end(&mut self, error: Error) {
        match &mut self.role {
            Role::Over(_) => return,
            Role::Alone => {}
            Role::Server(server) => server.tell_all(&error),
            Role::Client(client) => client.tell(&error),
        }
        self.role = Role::Over(error);
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Meeting(rank {} of {})", self.rank, self.size)
    }
}
