//! A connection's first message, which says which contexts it joins.

use zerocopy::IntoBytes;

use super::pipe::Pipe;
use super::region::Region;
use super::wire::Hello;
use crate::error::Result;
use crate::proto::Request;
use crate::runtime::Connection;

/// A connection whose first message is on its way.
pub struct Handshake {
    pub pipe: Pipe,
    pub hello: Region,
    request: Option<Request>,
}

impl Handshake {
    pub fn new(connection: Connection, hello: &Hello) -> Result<Self> {
        Ok(Self {
            pipe: Pipe::new(connection),
            hello: Region::holding(hello.as_bytes())?,
            request: None,
        })
    }

    pub fn has_passed(&mut self) -> Result<bool> {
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
