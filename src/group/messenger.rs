//! The way to the other ranks of a job, and the notices that go along it.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::Group;
use super::wire::{self, Introduction, NOTICES, News, Notice, SILENCE, VERSION};
use crate::endpoint::{Address, Context, Endpoint, Envelope, Filter, Operation, PeerContext};
use crate::error::{Error, Result};
use crate::launch::Meeting;
use crate::random;

/// For the last words of a rank that has gone to come in, and for this rank's to go out.
const DRAIN_TIME: Duration = Duration::from_secs(3);

pub struct Messenger {
    pub context: Context,
    pub rank: usize,
    /// By rank.
    pub peers: Vec<PeerContext>,
    pub salt: u32,
}

impl Messenger {
    /// Learns every rank's address.
    pub fn introduce(
        meeting: &mut Meeting,
        endpoint: &Endpoint,
        index: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let mut messenger = Self {
            context: endpoint.context(index)?,
            rank: meeting.rank(),
            peers: Vec::new(),
            salt: 0,
        };
        let mine = Introduction {
            version: VERSION.into(),
            context: (index as u32).into(),
            salt: random::bytes()?.into(),
            address: endpoint.address().to_bytes(),
        };
        for (rank, bytes) in meeting
            .all_gather(mine.as_bytes(), timeout)?
            .iter()
            .enumerate()
        {
            let theirs = Introduction::decode(rank, bytes)?;
            if rank == 0 {
                messenger.salt = theirs.salt.get();
            }
            let peer = endpoint.insert(&Address::from_bytes(&theirs.address)?);
            messenger
                .peers
                .push(peer.context(theirs.context.get() as usize));
        }
        Ok(messenger)
    }

    pub fn tell(&mut self, rank: usize, group: Group, news: News) {
        let sender = self.rank;
        let notice = Notice {
            group,
            sender,
            news,
        };
        let envelope = Envelope::tagged(wire::tag(self.salt, NOTICES));
        // A rank that cannot be reached is not waiting.
        let _ = (self.context).inject(self.peers[rank], envelope, &notice.encode());
    }

    pub fn tell_failure(&mut self, rank: usize, group: Group, sequence: u64, error: &Error) {
        let error = error.clone();
        self.tell(rank, group, News::Failure { sequence, error });
    }

    /// A rank that seems dead may only have left after passing on a notice, which names the real
    /// cause. A receive from it fails only after all that it said has been delivered.
    pub fn drain(&mut self, rank: usize) {
        let filter = Filter::tagged(wire::tag(self.salt, SILENCE)).sent_by(self.peers[rank]);
        if let Ok(operation) = self.context.receive(filter, &[])
            && let Ok(None) = self.context.wait(operation, Some(DRAIN_TIME))
        {
            self.give_up(operation);
        }
    }

    /// So that the caller may exit at once, and its neighbours still learn why.
    pub fn flush(&mut self) {
        self.context.flush(Some(DRAIN_TIME));
    }

    pub fn give_up(&mut self, operation: Operation) {
        // Either fails only for an operation that has been forgotten already.
        let _ = self.context.cancel(operation);
        let _ = self.context.detach(operation);
    }
}
