//! One end of a bulk connection, which moves payload straight between regions.
//!
//! The receiver says in which order extents travel, since on verbs a send can only take the oldest
//! credit. So both ends have the same queue of extents, and cut them into the same chunks.

use std::collections::VecDeque;

use super::operations::Slot;
use crate::endpoint::Region;
use crate::endpoint::pipe::Pipe;
use crate::endpoint::region::Part;
use crate::endpoint::wire::CHUNK_BYTES;
use crate::error::{Error, Result, error};
use crate::proto::Request;
use crate::runtime::Transfer;

/// Chunks in flight. A receiver posts further ahead, so that a sender does not wait for credits.
const SENDS: usize = 32;
const RECEIVES: usize = 128;

/// What a run of extents is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Own(Slot),
    PeersPut {
        id: u64,
        length: usize,
        data: Option<u64>,
    },
    PeersGet,
    /// Nothing is counted or said when it ends.
    Nothing,
}

/// A range that is contiguous at both ends.
pub enum Extent {
    Bytes(Part),
    /// So many bytes are awaited and cannot be sent. Each chunk is an empty message.
    Missing(usize),
}

struct Chunk {
    request: Request,
    transfer: Transfer,
    region: Option<Region>,
    is_flushing: bool,
    /// Of the run that it ends.
    purpose: Option<Purpose>,
    flaw: Option<Error>,
}

#[derive(Default)]
pub struct Bulk {
    // First, so that the lanes stop before the regions can be lent or freed.
    pub pipe: Option<Pipe>,
    waiting: VecDeque<(Extent, Option<Purpose>)>,
    flying: VecDeque<Chunk>,
    /// Why not all of a run moves: the one that is being posted, and the one that is finishing.
    posting_flaw: Option<Error>,
    finishing_flaw: Option<Error>,
}

impl Bulk {
    /// There is at least one extent, and none is empty.
    pub fn queue(&mut self, extents: impl Iterator<Item = Extent>, purpose: Purpose) {
        self.waiting.extend(extents.map(|extent| (extent, None)));
        if let Some((_, last)) = self.waiting.back_mut() {
            *last = Some(purpose);
        }
    }

    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_flying(&self) -> bool {
        self.pipe.is_some() && !self.flying.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.pipe.is_some() && !(self.flying.is_empty() && self.waiting.is_empty())
    }

    /// Returns whether it posted anything.
    pub fn post(&mut self) -> Result<bool> {
        let (Some(pipe), before) = (&mut self.pipe, self.flying.len()) else {
            return Ok(false);
        };
        let sends = pipe.connection.is_send_half();
        while self.flying.len() < if sends { SENDS } else { RECEIVES }
            && let Some((extent, purpose)) = self.waiting.front_mut()
        {
            let mut transfer = Transfer {
                address: 0,
                length: 0,
                tag: 0,
                region: None,
            };
            if let Extent::Bytes(part) = extent {
                match pipe.register(&part.region) {
                    Ok(id) => {
                        (transfer.address, transfer.region) = (part.address(), Some(id));
                        transfer.length = part.length.min(CHUNK_BYTES);
                    }
                    Err(why) => {
                        why.report();
                        (*extent, self.posting_flaw) = (Extent::Missing(part.length), Some(why));
                    }
                }
            }
            let request = match sends {
                true => pipe.connection.send(transfer)?,
                false => pipe.connection.receive(&[transfer])?,
            };
            let Some(request) = request else { break };
            let (region, left) = match extent {
                Extent::Bytes(part) => (Some(part.take(CHUNK_BYTES).region), part.length),
                Extent::Missing(length) => {
                    *length = length.saturating_sub(CHUNK_BYTES);
                    (None, *length)
                }
            };
            self.flying.push_back(Chunk {
                request,
                transfer,
                region,
                is_flushing: false,
                purpose: purpose.filter(|_| left == 0),
                flaw: self.posting_flaw.take(),
            });
            if left == 0 {
                self.waiting.pop_front();
            }
        }
        Ok(self.flying.len() > before)
    }

    /// The next run that has finished, with why not all of it moved. `worked` is set by any chunk.
    pub fn take_finished(&mut self, worked: &mut bool) -> Result<Option<(Purpose, Option<Error>)>> {
        let Some(Pipe { connection, .. }) = &self.pipe else {
            return Ok(None);
        };
        while let Some(chunk) = self.flying.front_mut() {
            let mut moved = chunk.transfer.length;
            if !connection.test(chunk.request, |_, bytes| moved = bytes as usize)? {
                break;
            }
            *worked = true;
            let needs_flush = !chunk.is_flushing
                && !connection.is_send_half()
                && chunk.region.as_ref().is_some_and(Region::is_on_gpu);
            if moved < chunk.transfer.length {
                chunk.flaw = Some(error!(
                    Remote,
                    "the peer could not register its memory; its log says why"
                ));
            } else if needs_flush && let Some(flush) = connection.flush(&[chunk.transfer])? {
                (chunk.request, chunk.is_flushing) = (flush, true);
                continue;
            }
            let (purpose, flaw) = (chunk.purpose, chunk.flaw.take());
            self.flying.pop_front();
            self.finishing_flaw = self.finishing_flaw.take().or(flaw);
            if let Some(purpose) = purpose {
                return Ok(Some((purpose, self.finishing_flaw.take())));
            }
        }
        Ok(None)
    }
}

/// Cuts the parts at the boundaries of the lengths too, as far as both reach.
pub fn align(parts: impl IntoIterator<Item = Part>, lengths: &[usize]) -> Vec<Part> {
    let (mut extents, mut lengths, mut wanted) = (Vec::new(), lengths.iter(), 0);
    for mut part in parts {
        while part.length > 0 {
            if wanted == 0 {
                let Some(&length) = lengths.next() else {
                    return extents;
                };
                wanted = length;
            }
            let extent = part.take(wanted);
            wanted -= extent.length;
            extents.push(extent);
        }
    }
    extents
}
