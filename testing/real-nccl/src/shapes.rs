//! How NCCL calls a plugin during one operation, recorded so that a simulation can call it alike.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Work;

/// One line of a recording.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub work: Work,
    /// The value of `NCCL_PROTO`.
    pub protocol: String,
    pub ranks: usize,
    #[serde(flatten)]
    pub calls: Calls,
}

/// Those of one proxy thread.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    /// Each with the number of connections that were called so.
    pub connections: Vec<(usize, Connection)>,
    /// The most connections that had requests at one time.
    pub busy_at_once: usize,
    /// Successful or not.
    pub tests: usize,
    /// From one call on a connection that has requests to its next: median, 99th percentile, most.
    pub gap_ns: [u64; 3],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Connection {
    /// In order, each with the number of times that it came in a row.
    pub posts: Vec<(usize, Post)>,
    /// The most requests that it had at one time.
    pub in_flight: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Post {
    /// Of this many bytes.
    Send(usize),
    /// Of a group, with this much room for each message.
    Receive(Vec<usize>),
}

/// NCCL 2.32.3 with four ranks on the stand-in GPU. Its gaps are those of two crowded cores.
pub fn on_stand_in() -> Vec<Shape> {
    parse(include_str!("../shapes/stand-in.jsonl"))
}

/// NCCL 2.28.9 with two ranks on one H100, and cores to spare.
pub fn on_h100() -> Vec<Shape> {
    parse(include_str!("../shapes/h100.jsonl"))
}

fn parse(recording: &str) -> Vec<Shape> {
    let shapes: Result<_, _> = recording.lines().map(serde_json::from_str).collect();
    shapes.expect("a test has read it")
}

/// Gathers [`Calls`]. Connections and requests are known by their handles.
#[derive(Default)]
pub(crate) struct Recording {
    connections: HashMap<usize, Watched>,
    owners: HashMap<usize, usize>,
    busy_at_once: usize,
    tests: usize,
    gaps: Vec<u64>,
}

#[derive(Default)]
struct Watched {
    connection: Connection,
    requests: usize,
    last_call: Duration,
}

impl Recording {
    /// A request of zero says that the plugin did not take the post.
    pub fn post(&mut self, connection: usize, request: usize, post: Post, now: Duration) {
        let watched = self.call(connection, now);
        if request == 0 {
            return;
        }
        watched.requests += 1;
        let Connection { posts, in_flight } = &mut watched.connection;
        *in_flight = watched.requests.max(*in_flight);
        count_run(posts, post);
        self.owners.insert(request, connection);
        let busy = self.connections.values().filter(|other| other.requests > 0);
        self.busy_at_once = self.busy_at_once.max(busy.count());
    }

    pub fn test(&mut self, request: usize, is_done: bool, now: Duration) {
        // A flush has no owner here.
        if let Some(&connection) = self.owners.get(&request) {
            self.tests += 1;
            self.call(connection, now).requests -= usize::from(is_done);
            if is_done {
                self.owners.remove(&request);
            }
        }
    }

    fn call(&mut self, connection: usize, now: Duration) -> &mut Watched {
        let watched = self.connections.entry(connection).or_default();
        if watched.requests > 0 {
            self.gaps.push((now - watched.last_call).as_nanos() as u64);
        }
        watched.last_call = now;
        watched
    }

    pub fn finish(mut self) -> Calls {
        let all = self.connections.into_values();
        let mut all: Vec<_> = all.map(|watched| watched.connection).collect();
        all.sort();
        let mut connections = Vec::new();
        all.into_iter()
            .for_each(|connection| count_run(&mut connections, connection));
        self.gaps.sort();
        let last = self.gaps.len().saturating_sub(1);
        let percentile = |percent| self.gaps.get(last * percent / 100).copied();
        Calls {
            connections,
            busy_at_once: self.busy_at_once,
            tests: self.tests,
            gap_ns: [50, 99, 100].map(|percent| percentile(percent).unwrap_or(0)),
        }
    }
}

fn count_run<T: PartialEq>(runs: &mut Vec<(usize, T)>, item: T) {
    match runs.last_mut() {
        Some((count, last)) if *last == item => *count += 1,
        _ => runs.push((1, item)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_posts_that_were_taken_and_gaps_with_requests_count() {
        let mut recording = Recording::default();
        let at = Duration::from_nanos;
        recording.post(1, 0, Post::Send(64), at(0));
        recording.post(1, 10, Post::Send(64), at(1000));
        recording.post(1, 11, Post::Send(64), at(1010));
        recording.test(10, true, at(1030));
        recording.test(11, false, at(1060));
        recording.test(11, true, at(1160));
        recording.post(2, 10, Post::Receive(vec![8, 16]), at(5000));
        let connection = |post, in_flight| {
            let posts = vec![(in_flight, post)];
            (1, Connection { posts, in_flight })
        };
        let expected = Calls {
            connections: vec![
                connection(Post::Receive(vec![8, 16]), 1),
                connection(Post::Send(64), 2),
            ],
            busy_at_once: 1,
            tests: 3,
            gap_ns: [20, 30, 100],
        };
        assert_eq!(recording.finish(), expected);
    }
}
