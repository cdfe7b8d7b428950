//! A host's calls, made as `Connection` makes them: the usual case first.

use crate::connection::{Half, Receiver, Request, Sender};
use crate::error::Result;
use crate::limits::MAX_GROUP;
use crate::memory::Buffer;
use crate::transport::{Glance, ReceiveLanes, SendLanes};

/// The bytes that a finished request moved, for each of its buffers.
pub type Sizes = arrayvec::ArrayVec<u32, MAX_GROUP>;

pub fn send(
    half: &mut Sender<impl SendLanes>,
    buffer: Buffer,
    tag: i32,
) -> Result<Option<Request>> {
    match half.send_usual(buffer, tag) {
        Glance::Only(request) => Ok(Some(request)),
        Glance::Nothing => Ok(None),
        Glance::Unsure => half.send(buffer, tag),
    }
}

pub fn receive(
    half: &mut Receiver<impl ReceiveLanes>,
    buffers: &[(Buffer, i32)],
) -> Result<Option<Request>> {
    if let &[(buffer, tag)] = buffers
        && let Some(request) = half.receive_usual(buffer, tag)
    {
        return Ok(Some(request));
    }
    half.receive(buffers)
}

pub fn test(half: &mut impl Half, request: Request, sizes: &mut Sizes) -> Result<bool> {
    let mut moved = |_, size| sizes.push(size);
    match half.glance(request, &mut moved) {
        Glance::Only(()) => Ok(true),
        Glance::Nothing => Ok(false),
        Glance::Unsure => half.test(request, moved),
    }
}
