//! A host's calls, through the runtime's own driver.

use super::control::{Control, Threads};
use super::model::Model;
use crate::error::Result;
use crate::limits::MAX_GROUP;
use crate::memory::Buffer;
use crate::proto::{Half, Receiver, Request, Sender};
use crate::runtime;

pub trait Simulated: Half<Lanes: Model> {}

impl<H: Half<Lanes: Model>> Simulated for H {}

pub type Driver<H> = runtime::Driver<H, Control<<H as Half>::Lanes>, Threads>;

/// The bytes that a finished request moved, for each of its buffers.
pub type Sizes = arrayvec::ArrayVec<u32, MAX_GROUP>;

pub fn send<M: Model>(
    half: &Driver<Sender<M>>,
    buffer: Buffer,
    tag: i32,
) -> Result<Option<Request>> {
    half.call(&mut half.lock(), |state| state.half.send(buffer, tag))
}

pub fn receive<M: Model>(
    half: &Driver<Receiver<M>>,
    buffers: &[(Buffer, i32)],
) -> Result<Option<Request>> {
    let buffers = buffers.iter().copied().map(Ok);
    half.call(&mut half.lock(), |state| state.half.receive(buffers))
}

pub fn test<H: Simulated>(half: &Driver<H>, request: Request) -> Result<Option<Sizes>> {
    half.call(&mut half.lock(), |state| {
        let mut sizes = Sizes::new();
        let is_finished = state.half.test(request, |_, size| sizes.push(size))?;
        Ok(is_finished.then_some(sizes))
    })
}
