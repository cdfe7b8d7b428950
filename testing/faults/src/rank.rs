//! The parent's handle on a rank.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use braid_process::{Child, Signal};
use serde::de::DeserializeOwned;

use crate::protocol::Order;
use crate::{Holdings, Status, Work};

const REPLY_TIME: Duration = Duration::from_secs(60);

/// Killed when dropped, and when the thread that started it ends.
pub struct Rank(Child);

/// Starts the set-up. A rank's next status shows how it went.
pub fn connect(sender: &Rank, receiver: &Rank, work: Work) -> Result<()> {
    let handles = receiver.ask(Order::Listen(work))?;
    sender.tell(Order::Connect(work, handles))
}

impl Rank {
    /// The command must end up in [`crate::serve`].
    pub fn spawn(command: Command) -> Result<Self> {
        let child = Child::spawn(command).context("starting a rank")?;
        child.channel().set_timeout(REPLY_TIME)?;
        Ok(Self(child))
    }

    /// Lets it post this many messages in all; at first, none. With nothing to post or test, a rank
    /// does not call the plugin.
    pub fn allow(&self, messages: u64) -> Result<()> {
        self.tell(Order::Allow(messages))
    }

    /// Whether it tests what it has posted, as it does at first.
    pub fn set_testing(&self, testing: bool) -> Result<()> {
        self.tell(Order::Test(testing))
    }

    /// Has it close the connection as soon as all that it is allowed has finished. It lives on.
    pub fn close_when_done(&self) -> Result<()> {
        self.tell(Order::Close)
    }

    /// Answered after every earlier order has been taken.
    pub fn status(&self) -> Result<Status> {
        self.ask(Order::Status)
    }

    /// When each message finished, by [`crate::now`].
    pub fn timeline(&self) -> Result<Vec<Duration>> {
        let nanoseconds: Vec<u64> = self.ask(Order::Timeline)?;
        Ok(nanoseconds.into_iter().map(Duration::from_nanos).collect())
    }

    /// The longest that a connection has gone without finishing a message, since this was last asked.
    pub fn take_stall(&self) -> Result<Duration> {
        self.ask(Order::Stall)
    }

    pub fn holdings(&self) -> Result<Holdings> {
        Holdings::of(self.0.pid())
    }

    pub fn kill(&self) {
        self.0.signal(Signal::SIGKILL);
    }

    /// As a debugger would.
    pub fn set_stopped(&self, stopped: bool) {
        self.0.signal(if stopped {
            Signal::SIGSTOP
        } else {
            Signal::SIGCONT
        });
    }

    fn tell(&self, order: Order) -> Result<()> {
        self.0.channel().send(&order).context("a rank has died")
    }

    fn ask<T: DeserializeOwned>(&self, order: Order) -> Result<T> {
        self.tell(order)?;
        let answer = self.0.channel().receive();
        answer
            .context("a rank does not answer")?
            .context("a rank has died")
    }
}
