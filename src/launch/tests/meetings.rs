use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rstest::rstest;

use crate::error::{ErrorKind, Result};
use crate::launch::wire::{self, VERSION};
use crate::launch::{Launch, LocalLaunch, MAX_CONTRIBUTION, Meeting};

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(200);

fn each<I: Send, T: Send>(
    inputs: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let start = |input| scope.spawn(|| body(input));
        let threads: Vec<_> = inputs.into_iter().map(start).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

fn on_ranks<T: Send>(size: usize, body: impl Fn(Meeting) -> T + Sync) -> Vec<T> {
    let local = LocalLaunch::new(size).unwrap();
    each(0..size, |rank| {
        body(Meeting::join(&local.launch(rank).unwrap(), LONG).unwrap())
    })
}

#[track_caller]
fn all_say<T>(outcomes: impl IntoIterator<Item = Result<T>>, words: &str) {
    for outcome in outcomes {
        let error = outcome.err().expect("an error").to_string();
        assert!(error.contains(words), "{error:?} lacks {words:?}");
    }
}

fn dial(launch: &Launch) -> TcpStream {
    let address = launch.root().unwrap().to_string();
    let attempts = (0..60_000).map(|_| {
        thread::sleep(Duration::from_millis(1));
        TcpStream::connect(&address)
    });
    attempts.flatten().next().expect("rank 0 listens")
}

#[rstest]
fn every_rank_gets_what_each_brought(#[values(1, 2, 5, 150)] size: usize) {
    let part = |rank: usize, round: usize| vec![(rank + round) as u8; (rank * 7 + round) % 40];
    on_ranks(size, |mut meeting| {
        let rank = meeting.rank();
        for round in 0..3 {
            let all: Vec<_> = (0..size).map(|rank| part(rank, round)).collect();
            assert_eq!(meeting.all_gather(&all[rank], Duration::MAX).unwrap(), all);
            let parts = if rank == 0 { &all[..] } else { &[] };
            assert_eq!(meeting.scatter(parts, LONG).unwrap(), all[rank]);
            let gathered = meeting.gather(&all[rank], LONG).unwrap();
            assert_eq!(gathered, if rank == 0 { all } else { Vec::new() });
        }
    });
}

#[test]
#[ignore = "it needs 9000 open files and some seconds of both cores"]
fn four_thousand_ranks_meet() {
    on_ranks(4000, |mut meeting| {
        let mine = (meeting.rank() as u32).to_le_bytes();
        let all = meeting.all_gather(&mine, LONG).unwrap();
        assert_eq!((all.len(), &all[meeting.rank()][..]), (4000, &mine[..]));
    });
}

#[test]
fn the_largest_contribution_passes_and_a_larger_one_ends_the_meeting() {
    let outcomes = on_ranks(2, |mut meeting| {
        let rank = meeting.rank();
        let all = meeting.all_gather(&vec![rank as u8; MAX_CONTRIBUTION], LONG);
        assert!(all.unwrap() == [vec![0; MAX_CONTRIBUTION], vec![1; MAX_CONTRIBUTION]]);
        meeting.all_gather(&vec![0; MAX_CONTRIBUTION + rank], LONG)
    });
    all_say(outcomes, "rank 1 brought 16777217 bytes");
}

#[test]
fn one_root_serves_meeting_after_meeting() {
    let local = LocalLaunch::new(3).unwrap();
    each(0..3, |rank| {
        let join = |_| Meeting::join(&local.launch(rank).unwrap(), LONG).unwrap();
        let mut meetings: Vec<_> = (0..5).map(join).collect();
        for (number, meeting) in (0..).zip(&mut meetings) {
            assert_eq!(meeting.all_gather(&[number], LONG).unwrap(), [[number]; 3]);
        }
    });
}

#[test]
fn ranks_that_never_join_are_named() {
    let local = LocalLaunch::new(4).unwrap();
    let first = local.launch(0).unwrap();
    thread::scope(|scope| {
        let root = scope.spawn(|| Meeting::join(&first, LONG));
        drop(dial(&first));
        let impatient = Meeting::join(&local.launch(2).unwrap(), SHORT);
        all_say([root.join().unwrap()], "2 ranks (1, 3) of 4 did not join");
        // Rank 0's answer counts only if it comes within a second.
        all_say([impatient], "rank 2");
    });
    all_say([Meeting::join(&first, SHORT)], "3 ranks (1, 2, 3) of 4");
    let lonely = Meeting::join(&local.launch(1).unwrap(), SHORT);
    all_say(
        [lonely],
        "did not find rank 0 at the root address 127.0.0.1:",
    );
}

#[rstest]
#[case(0, "rank 1 waited 200.0ms for rank 0")]
#[case(1, "rank 1 of 2 did not come before rank 0's timeout")]
fn a_late_rank_is_named_and_hears_of_it(#[case] late: usize, #[case] words: &str) {
    let timed_out = Barrier::new(2);
    let outcomes = on_ranks(2, |mut meeting| {
        let first = (meeting.rank() != late).then(|| meeting.barrier(SHORT));
        timed_out.wait();
        all_say(first, words);
        meeting.barrier(LONG)
    });
    all_say(outcomes, words);
}

#[rstest]
#[case((1, 3), "two processes both say that they are rank 1")]
#[case((0, 3), "two processes both say that they are rank 0")]
#[case((2, 5), "rank 2 says that the job has 5 ranks, and rank 0 says 3")]
fn ranks_that_disagree_all_hear_why(#[case] odd: (usize, usize), #[case] words: &str) {
    let local = LocalLaunch::new(3).unwrap();
    let first = local.launch(0).unwrap();
    thread::scope(|scope| {
        let root = scope.spawn(|| Meeting::join(&first, LONG));
        drop(dial(&first));
        let mut outcomes = each([(1, 3), odd], |(rank, size)| {
            let launch = Launch {
                rank,
                size,
                ..first.clone()
            };
            Meeting::join(&launch, LONG)
        });
        outcomes.push(root.join().unwrap());
        for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
            assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        }
        all_say(outcomes, words);
    });
}

#[rstest]
fn a_rank_that_goes_is_named_on_all_others(
    #[values(0, 2)] going: usize,
    #[values(None, Some("no\x1b[2Jdevice"))] reason: Option<&str>,
) {
    let outcomes = on_ranks(4, |mut meeting| {
        if meeting.rank() != going {
            return Some(meeting.all_gather(b"x", LONG));
        }
        reason.inspect(|reason| meeting.abort(reason));
        None
    });
    let how = reason.map_or("has died or left", |_| "gave up: no [2Jdevice");
    all_say(
        outcomes.into_iter().flatten(),
        &format!("rank {going} {how}"),
    );
}

#[test]
fn ranks_in_different_calls_are_told() {
    let outcomes = on_ranks(3, |mut meeting| match meeting.rank() {
        2 => meeting.gather(b"x", LONG),
        _ => meeting.all_gather(b"x", LONG),
    });
    all_say(outcomes, "ranks 0 and 2 are in different calls");
    let outcomes = on_ranks(2, |mut meeting| meeting.scatter(&[Vec::new()], LONG));
    all_say(outcomes, "rank 0 has 1 parts for 2 ranks");
}

#[test]
fn strangers_and_other_jobs_disturb_nobody() {
    let local = LocalLaunch::new(2).unwrap();
    let (first, second) = (local.launch(0).unwrap(), local.launch(1).unwrap());
    thread::scope(|scope| {
        let root = scope.spawn(|| Meeting::join(&first, LONG)?.all_gather(b"0", LONG));
        let mut silent: Vec<_> = (0..140).map(|_| dial(&first)).collect();
        assert_eq!(
            silent[0].read(&mut [0]).unwrap(),
            0,
            "the oldest makes room"
        );
        let huge = [&wire::hello(&second)[..12], &[0xff; 4]].concat();
        for words in [&b"GET / HTTP/1.1\r\n\r\n"[..], &huge] {
            let mut stream = dial(&first);
            stream.write_all(words).unwrap();
            assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
        }
        let foreign = each([0, 1], |rank| {
            let mut launch = local.launch(rank).unwrap();
            launch.job ^= 1;
            Meeting::join(&launch, LONG)
        });
        all_say(foreign, "another job's rank 0");
        let mut meeting = Meeting::join(&second, LONG).unwrap();
        assert_eq!(meeting.all_gather(b"1", LONG).unwrap(), [b"0", b"1"]);
        root.join().unwrap().unwrap();
    });
}

#[test]
fn a_root_that_is_another_program_is_reported() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    let join = |rank| Meeting::join(&Launch::new(rank, 2, &address).unwrap(), LONG);
    thread::scope(|scope| {
        scope.spawn(|| {
            for mut stream in server.incoming().take(2).flatten() {
                stream.write_all(b"SSH-2.0\r\n").unwrap();
                let _ = stream.read_to_end(&mut Vec::new());
            }
        });
        all_say([join(0)], "another program holds the root address");
        all_say([join(1)], "is not braid's rank 0: it does not speak braid");
    });
}

#[test]
fn another_version_is_told_both() {
    let local = LocalLaunch::new(2).unwrap();
    let first = local.launch(0).unwrap();
    thread::scope(|scope| {
        let root = scope.spawn(|| Meeting::join(&first, LONG));
        let mut hello = wire::hello(&local.launch(1).unwrap()).to_vec();
        hello[8] = 9;
        let (mut stream, mut answer) = (dial(&first), Vec::new());
        stream.write_all(&hello).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        let told = Err(wire::read_failure(&answer[16..]));
        let words = &format!("version 9 of braid's protocol, and rank 0 by version {VERSION}");
        all_say([told, root.join().unwrap()], words);
    });
}

#[test]
fn an_answer_that_is_cut_short_is_not_unpacked() {
    let parts = [b"ab".to_vec(), Vec::new()];
    assert_eq!(wire::unpack(&wire::pack(&parts), 2).unwrap(), parts);
    assert_eq!(wire::unpack(&wire::pack(&parts)[..9], 2), None);
}
