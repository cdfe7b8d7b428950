//! A warp: 32 threads that run together wherever they are at the same instruction.
//!
//! Those that are furthest behind go first, so that they catch up with the rest. Those that poll
//! memory in a loop give way, since what they wait for may be another thread's to do.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use zerocopy::FromZeros;

use super::frame::{Frame, Surroundings, Threads, WARP_SIZE, all_if, upward};
use super::instructions::{Instruction, Operation, Question, Vote};
use super::linker::{FunctionId, Linker};

const MAX_CALL_DEPTH: usize = 8;
const LOOPS_IN_A_TURN: u32 = 50;
/// Under LL128 a warp votes on the flags that it has polled, and then loads the data again, which
/// over PCIe takes this long. Sooner, it could see a copy by Linux that has stored a flag first.
const BUS_ROUND_TRIP: Duration = Duration::from_micros(2);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Place {
    /// Calls that have yet to return.
    depth: usize,
    function: FunctionId,
    index: usize,
}

impl Place {
    fn next(self) -> Self {
        let index = self.index + 1;
        Self { index, ..self }
    }

    /// Threads in a call are behind those that have returned from it.
    fn order(self) -> impl Ord {
        (Reverse(self.depth), self.function, self.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Ready,
    /// Until the warp's next turn.
    Polling,
    /// For these threads of the warp.
    Syncing(Threads),
    Waiting(Barrier),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Barrier {
    id: u32,
    /// The threads that it waits for; `None` for the whole block.
    pub count: Option<u32>,
}

/// Threads that are at one place and in one state.
#[derive(Clone, Copy)]
struct Strand {
    threads: Threads,
    /// Where they go on.
    place: Place,
    state: State,
    vote: Option<Vote>,
}

/// How the threads at a meeting have voted.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// It means something only within one warp.
    ayes: Threads,
    aye_count: u32,
    has_no: bool,
}

struct Call {
    frame: Box<Frame>,
    /// Where each thread goes when it returns.
    callers: [Place; WARP_SIZE],
}

#[derive(Default)]
pub struct Warp {
    strands: Vec<Strand>,
    /// By depth. Threads in different functions can share one, since each has its own column.
    calls: Vec<Call>,
    surroundings: Surroundings,
    /// In this turn.
    has_moved: bool,
    loops: u32,
}

impl Warp {
    /// Keeps the memory of an earlier launch.
    pub fn start(&mut self, kernel: FunctionId, surroundings: Surroundings) -> Result<()> {
        self.surroundings = surroundings;
        for call in &mut self.calls {
            call.frame.prepare(&surroundings);
        }
        let count = surroundings.block_size - surroundings.first_thread;
        self.enter(!Threads::MAX.unbounded_shl(count), kernel, 0);
        self.deepen(0)
    }

    pub fn is_finished(&self) -> bool {
        self.strands.is_empty()
    }

    /// The one at which all of its threads wait.
    pub fn barrier(&self) -> Option<Barrier> {
        let State::Waiting(barrier) = self.strands.first()?.state else {
            return None;
        };
        let is_there = |strand: &Strand| strand.state == State::Waiting(barrier);
        self.strands.iter().all(is_there).then_some(barrier)
    }

    /// Runs until every thread waits. Says whether any did what another could be waiting for.
    pub fn run(&mut self, linker: &mut Linker) -> Result<bool> {
        self.loops = 0;
        self.release(State::Polling, Tally::default());
        while let Some(first) = self.furthest_behind() {
            let strand = self.strands.swap_remove(first);
            let rival = self.furthest_behind().map(|next| self.strands[next].place);
            let is_near = |rival: &Place| {
                (rival.depth, rival.function) == (strand.place.depth, strand.place.function)
            };
            let limit = rival.filter(is_near).map_or(usize::MAX, |at| at.index);
            self.advance(strand, limit, linker)?;
            self.finish_syncs();
        }
        Ok(std::mem::take(&mut self.has_moved))
    }

    /// A line for each strand.
    pub fn describe(&self, linker: &mut Linker) -> Result<String> {
        let Surroundings {
            block,
            first_thread,
            ..
        } = self.surroundings;
        let line = |strand: &Strand| {
            let Strand {
                threads,
                state,
                place,
                ..
            } = strand;
            let next = &linker.code(place.function)?[place.index].text;
            Ok(format!(
                "block {block}, threads {first_thread}+{threads:#010x}: {state:?} before `{next}`\n"
            ))
        };
        self.strands.iter().map(line).collect()
    }

    fn furthest_behind(&self) -> Option<usize> {
        let ready = (0..self.strands.len()).filter(|&at| self.strands[at].state == State::Ready);
        ready.min_by_key(|&at| self.strands[at].place.order())
    }

    /// Runs a strand until it reaches the instruction `limit`, parts, waits or changes function.
    fn advance(&mut self, strand: Strand, limit: usize, linker: &mut Linker) -> Result<()> {
        let Strand {
            threads, mut place, ..
        } = strand;
        let code = linker.code(place.function)?;
        let frame = &mut *self.calls[place.depth].frame;
        let had_stored = std::mem::take(&mut frame.has_stored);
        let stop = loop {
            if place.index >= limit {
                break None;
            }
            let instruction = &code[place.index];
            let active = threads & frame.test(instruction.guard);
            match &instruction.operation {
                _ if active == 0 => {}
                Operation::Compute(action) => action(frame, active),
                &Operation::Branch(target) if active == threads && target > place.index => {
                    place.index = target;
                    continue;
                }
                _ => break Some((instruction, active)),
            }
            place.index += 1;
        };
        self.has_moved |= frame.has_stored;
        frame.has_stored |= had_stored;
        let Some((instruction, active)) = stop else {
            self.add(threads, place, State::Ready, None);
            return Ok(());
        };
        self.add(threads & !active, place.next(), State::Ready, None);
        self.divert(instruction, active, place)
    }

    /// Carries out an operation after which threads do not simply go on.
    fn divert(&mut self, instruction: &Instruction, threads: Threads, place: Place) -> Result<()> {
        let Call { frame, callers } = &mut self.calls[place.depth];
        let first = threads.trailing_zeros() as usize;
        match instruction.operation {
            Operation::Branch(index) => {
                let mut state = State::Ready;
                if index <= place.index {
                    self.loops += 1;
                    // A loop that stores may be waiting too, as that of the PAT algorithm is.
                    let is_long = self.loops > LOOPS_IN_A_TURN;
                    self.has_moved |= is_long;
                    if frame.has_polled && !frame.has_stored || is_long {
                        state = State::Polling;
                    }
                    (frame.has_polled, frame.has_stored) = (false, false);
                }
                self.add(threads, Place { index, ..place }, state, None);
            }
            Operation::Call(ref callee) => {
                let callees = *frame.read(callee);
                let depth = place.depth + 1;
                self.deepen(depth)?;
                upward(threads, |thread| {
                    self.calls[depth].callers[thread] = place.next();
                    self.enter(1 << thread, callees[thread] as usize, depth);
                });
            }
            Operation::Return if place.depth == 0 => self.has_moved = true,
            Operation::Return => {
                let callers = *callers;
                upward(threads, |thread| {
                    self.add(1 << thread, callers[thread], State::Ready, None);
                });
            }
            Operation::WarpSync { ref members, vote } => {
                if vote.is_some() && frame.has_polled {
                    let start = Instant::now();
                    while start.elapsed() < BUS_ROUND_TRIP {}
                }
                let members = frame.read(members)[first] as Threads;
                self.add(threads, place.next(), State::Syncing(members), vote);
            }
            Operation::Barrier {
                ref id,
                ref count,
                vote,
            } => {
                let barrier = Barrier {
                    id: frame.read(id)[first] as u32,
                    count: count.as_ref().map(|count| frame.read(count)[first] as u32),
                };
                self.add(threads, place.next(), State::Waiting(barrier), vote);
            }
            Operation::Unsupported(ref why) => {
                bail!("a thread reached `{}`: {why}", instruction.text)
            }
            Operation::Compute(_) => unreachable!("threads go on after it"),
        }
        Ok(())
    }

    fn deepen(&mut self, depth: usize) -> Result<()> {
        ensure!(depth < MAX_CALL_DEPTH, "a kernel's calls nest too deeply");
        if depth == self.calls.len() {
            let mut frame = Frame::new_box_zeroed().ok().context("out of memory")?;
            frame.prepare(&self.surroundings);
            let callers = [Place::default(); WARP_SIZE];
            self.calls.push(Call { frame, callers });
        }
        Ok(())
    }

    fn enter(&mut self, threads: Threads, function: FunctionId, depth: usize) {
        let place = Place {
            depth,
            function,
            index: 0,
        };
        self.add(threads, place, State::Ready, None);
    }

    fn add(&mut self, threads: Threads, place: Place, state: State, vote: Option<Vote>) {
        let is_alike = |strand: &&mut Strand| (strand.place, strand.state) == (place, state);
        if let Some(strand) = self.strands.iter_mut().find(is_alike) {
            strand.threads |= threads;
        } else if threads != 0 {
            self.strands.push(Strand {
                threads,
                place,
                state,
                vote,
            });
        }
    }

    /// Threads that have ended are not waited for.
    fn finish_syncs(&mut self) {
        while let Some(state) = self
            .strands
            .iter()
            .map(|strand| strand.state)
            .find(|&state| {
                let State::Syncing(members) = state else {
                    return false;
                };
                let is_absent =
                    |other: &Strand| other.threads & members != 0 && other.state != state;
                !self.strands.iter().any(is_absent)
            })
        {
            self.release(state, self.count(state, Tally::default()));
        }
    }

    /// Adds the votes of the threads that wait at `barrier`.
    pub fn vote(&self, barrier: Barrier, tally: Tally) -> Tally {
        self.count(State::Waiting(barrier), tally)
    }

    pub fn pass(&mut self, barrier: Barrier, tally: Tally) {
        self.release(State::Waiting(barrier), tally);
    }

    fn count(&self, state: State, mut tally: Tally) -> Tally {
        for strand in self.strands.iter().filter(|strand| strand.state == state) {
            if let Some(vote) = strand.vote {
                let frame = &self.calls[strand.place.depth].frame;
                let ayes = frame.test(vote.predicate) & strand.threads;
                tally.ayes |= ayes;
                tally.aye_count += ayes.count_ones();
                tally.has_no |= ayes != strand.threads;
            }
        }
        tally
    }

    fn release(&mut self, state: State, tally: Tally) {
        while let Some(at) = self.strands.iter().position(|strand| strand.state == state) {
            let strand = self.strands.swap_remove(at);
            if let Some(vote) = strand.vote {
                let frame = &mut self.calls[strand.place.depth].frame;
                let (slot, threads) = (vote.result, strand.threads);
                let number = |value: u32| [u64::from(value); WARP_SIZE];
                match vote.question {
                    Question::Any => frame.set(slot, threads, all_if(tally.aye_count > 0)),
                    Question::All => frame.set(slot, threads, all_if(!tally.has_no)),
                    Question::Which => frame.write(slot, threads, &number(tally.ayes)),
                    Question::HowMany => frame.write(slot, threads, &number(tally.aye_count)),
                }
            }
            self.add(strand.threads, strand.place, State::Ready, None);
        }
    }
}
