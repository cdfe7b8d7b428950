//! The hosts of a scripted connection, and their guarded buffers.

use std::sync::LazyLock;

use super::copy_of;
use crate::memory::{Buffer, Span};
use crate::proto::{Half, Receiver, Request, Sender};
use crate::proto::{ReceiveLanes, SendLanes};

pub const TAGS: usize = 3;
const LARGEST: usize = 64 << 10;
const OFFSETS: usize = 4096;
const GUARD: usize = 256;

/// Each message is a different stretch of this.
static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let byte = |index: usize| (((index * index) >> 3) % 251) as u8;
    (0..LARGEST + OFFSETS).map(byte).collect()
});

/// Not a byte of `TEXT`.
static BLANK: [u8; LARGEST] = [255; LARGEST];

/// The nth message with a tag, or the nth buffer for one.
#[derive(Clone, Copy, Debug)]
struct Label {
    tag: usize,
    nth: usize,
}

impl Label {
    fn text(self, length: u32) -> &'static [u8] {
        &TEXT[(self.nth * TAGS + self.tag) % OFFSETS..][..length as usize]
    }
}

struct Guarded {
    /// Reached only through spans.
    _memory: Vec<u8>,
    whole: Span,
    span: Span,
    label: Label,
    /// What it held when its host took it back.
    left_with: Option<Vec<u8>>,
}

impl Guarded {
    fn new(label: Label, length: u32) -> Self {
        let mut memory = vec![255; length as usize + 2 * GUARD];
        // SAFETY: the hosts outlive the halves, and never use `_memory`.
        let whole = unsafe { Span::new(memory.as_mut_ptr() as u64, memory.len() as u32) };
        Self {
            _memory: memory,
            whole,
            span: whole.after(GUARD).prefix(length),
            label,
            left_with: None,
        }
    }

    fn buffer(&self, key: usize) -> Buffer {
        Buffer {
            span: self.span,
            keys: [key as u32; 4],
            region: None,
        }
    }
}

#[derive(Default)]
pub struct Hosts {
    sources: Vec<Guarded>,
    /// A buffer's key is its place here.
    targets: Vec<Guarded>,
    /// For each tag, the sizes that have been sent, and how many buffers have been posted.
    sent: [Vec<u32>; TAGS],
    posted: [usize; TAGS],
    /// Each with its first buffer.
    sends: Vec<(Request, usize)>,
    receives: Vec<(Request, usize)>,
    /// Until the peer has lied, every byte and size must be right.
    pub were_lied_to: bool,
    pub received: usize,
}

impl Hosts {
    /// What a NIC may write with this key.
    pub fn registered(&self, key: u32) -> Option<Span> {
        self.targets.get(key as usize).map(|target| target.span)
    }

    pub fn buffers(&self) -> usize {
        self.sources.len() + self.targets.len()
    }

    pub fn send(&mut self, half: &mut Sender<impl SendLanes>, tag: usize, size: u32) {
        let nth = self.sent[tag].len();
        let source = Guarded::new(Label { tag, nth }, size);
        source.span.deliver(source.label.text(size));
        if let Ok(Some(request)) = half.send(source.buffer(0), tag as i32) {
            self.sends.push((request, self.sources.len()));
            self.sources.push(source);
            self.sent[tag].push(size);
        }
    }

    /// Each buffer has a tag and a size.
    pub fn receive(&mut self, half: &mut Receiver<impl ReceiveLanes>, buffers: &[(usize, u32)]) {
        let (first, posted) = (self.targets.len(), self.posted);
        let mut tagged = Vec::new();
        for &(tag, size) in buffers {
            let nth = self.posted[tag];
            let target = Guarded::new(Label { tag, nth }, size);
            tagged.push((target.buffer(self.targets.len()), tag as i32));
            self.targets.push(target);
            self.posted[tag] += 1;
        }
        if let Ok(Some(request)) = half.receive(tagged.into_iter().map(Ok)) {
            self.receives.push((request, first));
        } else {
            self.targets.truncate(first);
            self.posted = posted;
        }
    }

    /// Returns whether that send has finished.
    pub fn test_send(&mut self, half: &mut impl Half, which: usize) -> bool {
        let Some((index, sizes)) = test(half, &mut self.sends, which) else {
            return false;
        };
        let Guarded { span, label, .. } = self.sources[index];
        assert!(matches!(sizes[..], [size] if size <= span.len()));
        assert!(copy_of(span) == label.text(span.len()), "a source changed");
        // Whatever is read of it from now on shows as wrong bytes.
        span.deliver(&BLANK);
        true
    }

    /// Returns whether that receive has finished.
    pub fn test_receive(&mut self, half: &mut impl Half, which: usize) -> bool {
        let Some((first, sizes)) = test(half, &mut self.receives, which) else {
            return false;
        };
        for (target, size) in self.targets[first..].iter_mut().zip(sizes) {
            let (label, room) = (target.label, target.span.len());
            assert!(size <= room, "{size} bytes arrived in {room}");
            let bytes = target.left_with.insert(copy_of(target.span));
            if !self.were_lied_to {
                assert_eq!(size, self.sent[label.tag][label.nth].min(room), "{label:?}");
                let (message, rest) = bytes.split_at(size as usize);
                assert!(message == label.text(size), "wrong bytes in {label:?}");
                assert!(*rest == BLANK[..rest.len()], "bytes beyond {label:?}");
            }
        }
        self.received += 1;
        true
    }

    pub fn on_receiver_closed(&mut self) {
        for target in &mut self.targets {
            target.left_with.get_or_insert_with(|| copy_of(target.span));
        }
    }

    /// With `peer_writes`, as on verbs, nothing keeps a liar from a buffer while it is registered.
    pub fn check_memory(&self, peer_writes: bool) {
        for each in self.sources.iter().chain(&self.targets) {
            let (bytes, label) = (copy_of(each.whole), each.label);
            let (inside, behind) = bytes[GUARD..].split_at(each.span.len() as usize);
            let guards = [&bytes[..GUARD], behind];
            assert!(guards == [&BLANK[..GUARD]; 2], "a write outside {label:?}");
            if let Some(left_with) = &each.left_with
                && !(peer_writes && self.were_lied_to)
            {
                assert!(inside == left_with, "a late write to {label:?}");
            }
        }
    }
}

fn test(
    half: &mut impl Half,
    open: &mut Vec<(Request, usize)>,
    which: usize,
) -> Option<(usize, Vec<u32>)> {
    let (index, mut sizes) = (which.checked_rem(open.len())?, Vec::new());
    let is_finished = half.test(open[index].0, |_, size| sizes.push(size)).ok()?;
    is_finished.then(|| (open.remove(index).1, sizes))
}
