//! Two endpoints that know each other, and what the cases do alike with them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid::endpoint::{
    Completion, Context, Counter, Counts, Endpoint, Envelope, Filter, Operation, Outcome, Peer,
    Region, Slice,
};
use braid::{Error, Network};

pub const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
pub const AT_ONCE: Option<Duration> = Some(Duration::ZERO);

/// Long enough for something that should not happen to show that it does.
pub const A_WHILE: Option<Duration> = Some(Duration::from_millis(100));

/// Above the size that is copied.
pub const LARGE: usize = 100_000;

pub struct Pair {
    pub near: Endpoint,
    pub far: Endpoint,
    /// Each in the other's table.
    pub to_far: Peer,
    pub to_near: Peer,
}

impl Pair {
    pub fn new(contexts: usize) -> Self {
        let network = Arc::new(Network::open().unwrap());
        let [near, far] = [(); 2].map(|()| Endpoint::open(network.clone(), 0, contexts).unwrap());
        Self {
            to_far: near.insert(&far.address()),
            to_near: far.insert(&near.address()),
            near,
            far,
        }
    }

    /// The near and the far context with this index.
    pub fn contexts(&self, index: usize) -> (Context, Context) {
        let [near, far] = [&self.near, &self.far].map(|end| end.context(index).unwrap());
        (near, far)
    }
}

pub fn endpoint(contexts: usize) -> Endpoint {
    Endpoint::open(Network::open().unwrap(), 0, contexts).unwrap()
}

/// No byte is zero, and no two seeds or nearby offsets agree for long.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let byte = |index: usize| ((index + index / 251 + seed * 17) % 255 + 1) as u8;
    (0..length).map(byte).collect()
}

pub fn blank(length: usize) -> Region {
    Region::new(length).unwrap()
}

pub fn holding(bytes: &[u8]) -> Region {
    let region = blank(bytes.len());
    region.write(0, bytes).unwrap();
    region
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

pub fn gathered(region: &Region, ranges: &[std::ops::Range<usize>]) -> Vec<u8> {
    let bytes = contents(region);
    let parts = ranges.iter().map(|range| &bytes[range.clone()]);
    parts.collect::<Vec<_>>().concat()
}

pub fn slices<'a>(region: &'a Region, ranges: &[std::ops::Range<usize>]) -> Vec<Slice<'a>> {
    let slices = ranges.iter().map(|range| region.slice(range.clone()));
    slices.collect()
}

#[track_caller]
pub fn ended(context: &mut Context, operation: Operation) -> Completion {
    let completion = context.wait(operation, PATIENCE).unwrap();
    completion.expect("the operation has not ended")
}

#[track_caller]
pub fn done(context: &mut Context, operation: Operation) -> Completion {
    ended(context, operation).into_result().unwrap()
}

#[track_caller]
pub fn failed(context: &mut Context, operation: Operation) -> Error {
    match ended(context, operation).outcome {
        Outcome::Failed(error) => error,
        other => panic!("it ended as {other:?}"),
    }
}

#[track_caller]
pub fn says(error: Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

/// The successes and errors, once they come to `total`.
#[track_caller]
pub fn counted(context: &mut Context, counter: Counter, total: u64) -> (u64, u64) {
    let counts = context.wait_counts(counter, total, PATIENCE);
    let Counts { successes, errors } = counts.expect("the counter is short");
    (successes, errors)
}

/// Receives a message of any size up to [`LARGE`].
#[track_caller]
pub fn take(context: &mut Context, filter: Filter) -> (Completion, Vec<u8>) {
    let region = blank(LARGE);
    let receive = context.receive(filter, &[region.all()]).unwrap();
    let completion = done(context, receive);
    let bytes = contents(&region)[..completion.length].to_vec();
    (completion, bytes)
}

/// Returns once all messages that `from` has sent before have reached `to`.
#[track_caller]
pub fn catch_up(from: &mut Context, to: &mut Context, peer: braid::endpoint::PeerContext) {
    from.inject(peer, Envelope::tagged(u64::MAX), &[]).unwrap();
    take(to, Filter::tagged(u64::MAX));
}

#[track_caller]
pub fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(Some(start.elapsed()) < PATIENCE, "never saw that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
