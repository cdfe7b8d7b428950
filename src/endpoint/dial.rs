//! Connects to a peer's context.

use super::address::PeerContext;
use super::handshake::Handshake;
use super::local::LocalEndpoint;
use super::pipe::Pipe;
use super::wire::Hello;
use crate::error::Result;
use crate::limits::MAX_LANES;
use crate::locks::lock;
use crate::setup::Connecting;

/// Frames are too small to be cut, so a control connection has lanes only to outlive one.
const CONTROL_LANES: usize = 2;

/// A connection to a peer's context, in the making.
pub struct Dial {
    connecting: Connecting,
    hello: Hello,
    handshake: Option<Handshake>,
}

impl Dial {
    pub fn new(
        endpoint: &LocalEndpoint,
        from: usize,
        to: PeerContext,
        is_bulk: bool,
    ) -> Result<Box<Self>> {
        let handle = lock(&endpoint.table).resolve(to)?.handle()?;
        let lanes = if is_bulk { MAX_LANES } else { CONTROL_LANES };
        let network = &endpoint.network;
        Ok(Box::new(Self {
            connecting: network.connect_within(endpoint.device, handle, None, lanes)?,
            hello: Hello {
                is_bulk: is_bulk.into(),
                from_context: (from as u16).into(),
                to_context: (to.context as u16).into(),
                from: endpoint.address.to_bytes(),
            },
            handshake: None,
        }))
    }

    /// Empties the slot once the attempt has ended, either way.
    pub fn poll(slot: &mut Option<Box<Self>>) -> Result<Option<Pipe>> {
        let Some(mut dial) = slot.take() else {
            return Ok(None);
        };
        if dial.handshake.is_none()
            && let Some(connection) = dial.connecting.poll()?
        {
            dial.handshake = Some(Handshake::new(connection, &dial.hello)?);
        }
        if let Some(handshake) = &mut dial.handshake
            && handshake.has_passed()?
        {
            return Ok(dial.handshake.map(|handshake| handshake.pipe));
        }
        *slot = Some(dial);
        Ok(None)
    }
}
