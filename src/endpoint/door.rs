//! Makes connections, and learns which contexts each one joins.

use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::hub::{Arrival, Hub, Site};
use super::pipe::Pipe;
use super::rest::Bell;
use super::wire::{Hello, violation};
use super::{Address, PeerContext, Region, lock};
use crate::connection::Request;
use crate::error::Result;
use crate::limits::MAX_LANES;
use crate::setup::{Connecting, Connection, Listener};

/// Frames are too small to be cut, so a control connection has lanes only to outlive one.
const CONTROL_LANES: usize = 2;

/// A connection whose first message is on its way.
struct Greeting {
    pipe: Pipe,
    hello: Region,
    request: Option<Request>,
}

impl Greeting {
    fn new(connection: Connection, hello: &Hello) -> Result<Self> {
        Ok(Self {
            pipe: Pipe::new(connection),
            hello: Region::holding(hello.as_bytes())?,
            request: None,
        })
    }

    fn has_passed(&mut self) -> Result<bool> {
        if self.request.is_none() {
            let hello = self.pipe.transfer(&self.hello)?;
            self.request = match self.pipe.connection.is_send_half() {
                true => self.pipe.connection.send(hello)?,
                false => self.pipe.connection.receive(&[hello])?,
            };
        }
        self.request.map_or(Ok(false), |request| {
            self.pipe.connection.test(request, |_, _| {})
        })
    }
}

/// A connection to a peer's context, in the making.
pub struct Dial {
    connecting: Connecting,
    hello: Hello,
    greeting: Option<Greeting>,
}

impl Dial {
    pub fn new(site: &Site, from: usize, to: PeerContext, is_bulk: bool) -> Result<Box<Self>> {
        let handle = lock(&site.table).resolve(to)?.handle()?;
        let lanes = if is_bulk { MAX_LANES } else { CONTROL_LANES };
        let network = &site.network;
        Ok(Box::new(Self {
            connecting: network.connect_within(site.device, handle, None, lanes)?,
            hello: Hello {
                is_bulk: is_bulk.into(),
                from_context: (from as u16).into(),
                to_context: (to.context as u16).into(),
                from: site.address.to_bytes(),
            },
            greeting: None,
        }))
    }

    /// Empties the slot once the attempt has ended, either way.
    pub fn poll(slot: &mut Option<Box<Self>>) -> Result<Option<Pipe>> {
        let Some(mut dial) = slot.take() else {
            return Ok(None);
        };
        if dial.greeting.is_none()
            && let Some(connection) = dial.connecting.poll()?
        {
            dial.greeting = Some(Greeting::new(connection, &dial.hello)?);
        }
        if let Some(greeting) = &mut dial.greeting
            && greeting.has_passed()?
        {
            return Ok(dial.greeting.map(|greeting| greeting.pipe));
        }
        *slot = Some(dial);
        Ok(None)
    }
}

/// Takes in peers' connections, on the progress thread.
pub struct Door {
    listener: Listener,
    pub knocker: Arc<Bell>,
    /// The listener may have a sender that it has not looked at.
    may_have_more: bool,
    greetings: Vec<Greeting>,
}

impl Door {
    pub fn new(listener: Listener, knocker: Arc<Bell>) -> Self {
        Self {
            listener,
            knocker,
            may_have_more: false,
            greetings: Vec::new(),
        }
    }

    /// Whether only polling will show its next progress.
    pub fn is_busy(&self) -> bool {
        self.may_have_more || !self.greetings.is_empty()
    }

    /// Returns whether anything happened. A connection that fails here fails at its sender too.
    pub fn advance(&mut self, hub: &Hub) -> bool {
        let mut worked = self.knocker.take_news();
        if worked || self.may_have_more {
            let was_busy = self.listener.is_busy();
            let greet = |connection| Greeting::new(connection, &Hello::new_zeroed());
            let accepted = self.listener.accept();
            let greeting = accepted.and_then(|accepted| accepted.map(greet).transpose());
            let greeting = greeting.inspect_err(|why| why.report());
            worked |= !matches!(greeting, Ok(None));
            self.may_have_more = worked || was_busy || self.listener.is_busy();
            self.greetings.extend(greeting.ok().flatten());
        }
        for index in (0..self.greetings.len()).rev() {
            let passed = self.greetings[index].has_passed();
            if !matches!(passed, Ok(false)) {
                let greeting = self.greetings.swap_remove(index);
                if let Err(why) = passed.and_then(|_| hand_over(greeting, hub)) {
                    why.report();
                }
                worked = true;
            }
        }
        worked
    }
}

fn hand_over(greeting: Greeting, hub: &Hub) -> Result<()> {
    let mut hello = Hello::new_zeroed();
    greeting.hello.read(0, hello.as_mut_bytes())?;
    drop(greeting.hello);
    let (address, from) = (Address::from_bytes(&hello.from)?, hello.from_context.get());
    let station = hub
        .stations
        .get(usize::from(hello.to_context.get()))
        .filter(|_| usize::from(from) < address.contexts())
        .ok_or_else(|| violation("a greeting of an unknown context"))?;
    let peer = lock(&hub.site.table).insert(&address);
    lock(&station.post.arrivals).push(Arrival {
        from: peer.context(from.into()),
        is_bulk: hello.is_bulk != 0,
        pipe: greeting.pipe,
    });
    station.post.bell.announce();
    Ok(())
}
