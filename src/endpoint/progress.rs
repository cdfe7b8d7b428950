//! The thread that takes in connections, and serves the contexts that nobody is calling.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;

use super::door::Door;
use super::engine::Engine;
use super::hub::{Hub, Station};
use super::lock;
use super::manners::{Manners, Pause};
use super::rest::{Need, Rest};
use crate::clock::{self, MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::locks::try_lock;

/// How long it looks for more work before it sleeps.
const POLLING_TIME: Nanos = 100 * MICROSECOND;

/// Between looks at a context that is being called. The pause grows while that lasts.
const SHORTEST_PAUSE: Nanos = MILLISECOND;
const LONGEST_PAUSE: Nanos = 4 * MILLISECOND;

/// How long closing waits for what has been sent to leave.
const LINGER: Nanos = 5 * SECOND;

#[derive(Clone, Copy, Default)]
struct Watch {
    /// Until then, the context is left to its holder.
    next_look: Nanos,
    pause: Nanos,
    /// Its bell's place in the last sleep.
    bell: Option<usize>,
    has_rung: bool,
}

impl Watch {
    /// The engine, if it is this thread's to serve. Its holder's next call then rings our bell.
    fn take<'a>(&mut self, station: &'a Station, now: Nanos) -> Option<MutexGuard<'a, Engine>> {
        if now < self.next_look {
            return None;
        }
        let unattended = station.unattended.swap(true, Ordering::Relaxed);
        let engine = unattended.then(|| try_lock(&station.engine)).flatten();
        let Some(mut engine) = engine else {
            self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.next_look = now + self.pause;
            return None;
        };
        self.pause = 0;
        engine.is_watched = true;
        // A holder that sleeps in a wait listens for the context's bell and sockets itself.
        (!engine.holder_sleeps).then_some(engine)
    }
}

pub fn run(hub: &Hub, mut door: Door) {
    let mut watches = vec![Watch::default(); hub.stations.len()];
    let (mut rest, mut last_work, mut deadline) = (Rest::default(), 0, None);
    let mut manners = Manners::default();
    loop {
        let now = clock::now();
        if hub.bell.take_news() {
            deadline = Some(now + LINGER);
        }
        let mut worked = door.advance(hub);
        for (station, watch) in hub.stations.iter().zip(&mut watches) {
            if let Some(mut engine) = watch.take(station, now) {
                if std::mem::take(&mut watch.has_rung) {
                    station.post.bell.silence();
                }
                worked |= engine.advance(None);
            }
        }
        let owes = |station: &Station| lock(&station.engine).owes_delivery();
        if deadline.is_some_and(|deadline| now >= deadline || !hub.stations.iter().any(owes)) {
            break;
        } else if worked {
            last_work = clock::now();
            continue;
        }
        let idle = now.saturating_sub(last_work);
        match manners.pause(now, idle, POLLING_TIME) {
            Pause::None => {}
            Pause::Offer => manners.offer_processor(),
            Pause::Sleep => {
                rest.clear();
                if door.is_busy() || deadline.is_some() {
                    rest.need(Need::Polling);
                }
                sleep(hub, &door, &mut watches, &mut rest, now, idle);
            }
        }
    }
    drop(door);
    for station in &hub.stations {
        lock(&station.engine).close();
    }
}

fn sleep(hub: &Hub, door: &Door, watches: &mut [Watch], rest: &mut Rest, now: Nanos, idle: Nanos) {
    let own_bells = [&hub.bell, &door.knocker].map(|bell| (bell, rest.listen_for(bell)));
    let mut limit = Nanos::MAX;
    for (station, watch) in hub.stations.iter().zip(&mut *watches) {
        watch.bell = watch.take(station, now).map(|engine| {
            engine.watch(rest);
            rest.listen_for(&station.post.bell)
        });
        if now < watch.next_look {
            limit = limit.min(watch.next_look - now);
        }
    }
    rest.sleep(idle, limit);
    for (bell, place) in own_bells {
        if rest.has_rung(place) {
            bell.silence();
        }
    }
    for watch in watches {
        watch.has_rung |= watch.bell.is_some_and(|place| rest.has_rung(place));
    }
}
