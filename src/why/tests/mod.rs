mod large_job;
mod steps;
mod verdicts;

use super::clues::Clues;
use super::{Link, WINDOW, Watch, Who};
use crate::clock::{SECOND, Stamp};
use crate::proto::Posture;
use crate::telemetry::live::Awaited;

/// Machines have `each` ranks.
fn who(rank: usize, each: usize) -> Who {
    Who {
        rank: Some(rank as u32),
        host: format!("node{}", rank / each),
        pid: 100 + rank as u32,
    }
}

/// A half that has been still throughout.
#[derive(Clone)]
struct Half {
    link: Link,
    posture: Posture,
    is_awaited: bool,
}

impl Half {
    fn new(own: Who, peer: Who, is_sender: bool, wait: Option<Awaited>) -> Self {
        Self {
            link: Link::new(own, "mlx5_0", peer, "mlx5_0", is_sender),
            posture: Posture {
                wait: wait.map(|it| (it, Stamp::default())),
                ..Posture::default()
            },
            is_awaited: false,
        }
    }
}

fn clues_of(who: &Who, halves: &[Half], has_mates: bool) -> Clues {
    let mut watch = Watch::new(halves.iter().map(|it| (it.link.clone(), it.posture)));
    (0..halves.len())
        .filter(|&it| halves[it].is_awaited)
        .for_each(|it| watch.on_awaited(it));
    watch.sample(halves.iter().map(|it| it.posture), WINDOW);
    watch.finish(who, has_mates, WINDOW, |_| 7 * SECOND)
}
