use std::time::Duration;

use super::{Half, clues_of, who};
use crate::clock::{MILLISECOND, Nanos, SECOND, Stamp};
use crate::proto::Posture;
use crate::telemetry::live::Awaited;
use crate::why::clues::{BusyLink, Clues, End, Fault, Harm, Stance, Stepper, Stop, Suspect};
use crate::why::verdict::judge;
use crate::why::{Absence, Cause, MAX_MESSAGE, Message, Reply, WINDOW, Watch, Who};

/// Four machines of one rank. Each has sent its part and waits for the one before, until `change`
/// alters a rank's sending and receiving halves.
fn ring(change: impl Fn(usize, &mut Half, &mut Half)) -> Vec<(Cause, Option<u32>, bool)> {
    let mut ranks = [0, 1, 2, 3].map(|rank| {
        let mut to = Half::new(who(rank, 1), who((rank + 1) % 4, 1), true, None);
        let mut from = Half::new(
            who(rank, 1),
            who((rank + 3) % 4, 1),
            false,
            Some(Awaited::Data),
        );
        change(rank, &mut to, &mut from);
        [to, from]
    });
    let mut clues = Clues::default();
    for rank in 0..4 {
        ranks[rank][0].is_awaited = ranks[(rank + 1) % 4][1].posture.wait.is_some();
        ranks[rank][1].is_awaited = ranks[(rank + 3) % 4][0].posture.wait.is_some();
        clues.add(clues_of(&who(rank, 1), &ranks[rank], false), 0, 0);
    }
    let findings = judge(&clues).findings.into_iter();
    findings.map(|it| (it.cause, it.rank, it.sure)).collect()
}

#[test]
fn an_idle_job_has_no_findings() {
    assert_eq!(ring(|_, _, from| from.posture.wait = None), []);
}

#[test]
fn the_rank_that_waits_for_nobody_is_late() {
    let found = ring(|rank, _, from| _ = from.posture.wait.take_if(|_| rank == 2));
    assert_eq!(found, [(Cause::LateRank, Some(2), true)]);
}

#[test]
fn in_a_circle_of_waits_it_is_the_rank_that_has_not_sent_since_it_posted() {
    let found = ring(|rank, _, from| {
        if rank == 1 {
            from.posture.wait = Some((Awaited::Data, Stamp::now()));
        }
    });
    assert_eq!(found, [(Cause::LateRank, Some(1), true)]);
}

#[test]
fn a_circle_with_nothing_to_tell_its_ranks_apart_gives_no_sure_answer() {
    assert!(matches!(ring(|_, _, _| ())[..], [] | [(_, _, false)]));
}

#[test]
fn a_credit_stuck_on_a_dead_link_is_no_ranks_fault() {
    let found = ring(|rank, to, from| match rank {
        0 => to.posture.wait = Some((Awaited::Credit, Stamp::default())),
        1 => from.posture.blocked_for = Some(SECOND),
        _ => {}
    });
    assert_eq!(found, [(Cause::DeadLink, Some(0), true)]);
}

#[test]
fn a_piece_that_never_arrives_is_no_ranks_fault() {
    let found = ring(|rank, to, from| match rank {
        0 => to.posture.wait = Some((Awaited::Acknowledgement, Stamp::default())),
        2 => from.posture.wait = None,
        _ => {}
    });
    assert_eq!(found, [(Cause::SlowLink, Some(0), false)]);
}

/// Ten ranks each send to these, at so many MB/s to each, beside ten links that carry 1,000.
fn slow_ends(
    peers: impl Fn(usize) -> Vec<usize>,
    rate: u64,
    transit: Option<Nanos>,
) -> Vec<Option<u32>> {
    let mut clues = Clues::default();
    for rank in 0..20 {
        let peers = |rank| {
            if rank < 10 {
                peers(rank)
            } else {
                vec![10 + (rank + 1) % 10]
            }
        };
        let half = |peer, sends: bool| {
            Half::new(
                who(rank, 1),
                who(peer, 1),
                sends,
                sends.then_some(Awaited::Acknowledgement),
            )
        };
        let from = (0..20)
            .filter(|&it| peers(it).contains(&rank))
            .map(|it| half(it, false));
        let halves = Vec::from_iter(peers(rank).into_iter().map(|it| half(it, true)).chain(from));
        let mut watch = Watch::new(halves.iter().map(|it| (it.link.clone(), it.posture)));
        let bytes = WINDOW / 1000 * if rank < 10 { rate } else { 1000 };
        watch.sample(
            halves.iter().map(|it| Posture {
                bytes,
                pieces: 1000,
                transit: it
                    .posture
                    .wait
                    .and(if rank < 10 { transit } else { Some(0) }),
                ..it.posture
            }),
            WINDOW,
        );
        clues.add(watch.finish(&who(rank, 1), false, WINDOW, |_| 0), 0, 0);
    }
    let findings = judge(&clues).findings.into_iter();
    findings.map(|it| it.rank).collect()
}

#[test]
fn a_port_that_many_peers_share_is_not_slow() {
    let to_all = |rank| Vec::from_iter((0..10).filter(|&it| it != rank));
    let to_root = |rank| Vec::from_iter((rank > 0).then_some(0));
    assert_eq!(slow_ends(to_all, 60, Some(0)), []);
    assert_eq!(slow_ends(to_root, 60, Some(0)), []);
    assert_eq!(slow_ends(to_root, 10, Some(0)), [Some(0)]);
}

#[test]
fn a_link_that_mostly_rests_must_be_slower_to_be_named() {
    let is_sure = |speed: u64, is_saturated| {
        let ends = Half::new(who(0, 1), who(1, 1), true, None).link.ends;
        let clues = Clues {
            busy_links: vec![BusyLink {
                ends,
                speed: Some(speed << 20),
                is_saturated,
            }],
            speeds: [(60, 10)].into(),
            ..Clues::default()
        };
        judge(&clues).findings.first().map(|it| it.sure)
    };
    let all = [is_sure(100, true), is_sure(100, false), is_sure(25, false)];
    assert_eq!(all, [Some(false), None, Some(true)]);
}

#[test]
fn a_long_path_or_a_slow_reader_is_no_slow_link() {
    let to_root = |rank| Vec::from_iter((rank > 0).then_some(0));
    for transit in [Some(2 * MILLISECOND), None] {
        assert_eq!(slow_ends(to_root, 10, transit), []);
    }
}

#[test]
fn of_many_peers_those_hear_at_once_that_have_been_awaited_longest() {
    Stamp::calibrate();
    let halves = Vec::from_iter((1..=20).map(|peer| {
        let mut half = Half::new(who(0, 1), who(peer, 1), false, None);
        half.posture.wait = Some((Awaited::Data, Stamp::now()));
        std::thread::sleep(Duration::from_millis(if peer == 1 { 300 } else { 10 }));
        half
    }));
    let mut watch = Watch::new(halves.iter().map(|it| (it.link.clone(), it.posture)));
    watch.sample(halves.iter().map(|it| it.posture), 0);
    let told = watch.take_awaited();
    assert!(told.contains(&0) && told.len() <= 8, "{told:?}");
    assert_eq!(watch.take_awaited(), [0; 0]);
}

#[test]
fn a_standby_is_no_proof_of_a_dead_nic_but_a_port_that_is_down_is() {
    let with_port = |is_down| {
        ring(|rank, to, from| {
            from.posture.wait = None;
            to.posture.is_on_standby = rank == 1;
            to.posture.is_down = [false, is_down];
        })
    };
    assert_eq!(with_port(false), [(Cause::DeadLink, Some(1), false)]);
    assert_eq!(with_port(true), [(Cause::DeadNic, Some(2), true)]);

    let with_two_peers = ring(|rank, to, from| {
        from.posture.wait = None;
        to.posture.is_on_standby = rank >= 2;
    });
    assert_eq!(with_two_peers, [(Cause::DeadNic, Some(3), false)]);
}

#[test]
fn two_dead_links_with_one_end_in_common_are_a_dead_nic() {
    let found = ring(|rank, to, _| to.posture.blocked_for = (rank >= 2).then_some(SECOND));
    assert_eq!(found, [(Cause::DeadNic, Some(3), true)]);
}

/// With the longest names and numbers, and more of everything than is kept.
fn worst_clues() -> Clues {
    let name = |nth: u32| format!("{nth:\"<64}");
    let who = |nth| Who {
        rank: Some(u32::MAX),
        host: name(nth),
        pid: u32::MAX,
    };
    let ends = |nth| {
        [nth, nth + 1].map(|nth| End {
            who: who(nth),
            device: name(nth),
        })
    };
    let counts = || (0..=u8::MAX).map(|it| (it, u32::MAX)).collect();
    let mut clues = Clues::default();
    for nth in 0..100 {
        let suspect = Suspect {
            who: who(nth),
            stance: Stance::Waiting,
            awaited_on: name(nth),
            has_mates: false,
            is_behind: false,
            quiet_for: [i64::MIN, i64::MAX][nth as usize % 2],
            slack: u64::MAX,
        };
        let more = Clues {
            answered: u32::MAX,
            waiting: u32::MAX,
            moving: u32::MAX,
            absent: vec![(Absence::Unreached, who(nth))],
            faults: vec![Fault {
                harm: Harm::OnStandby,
                ends: ends(nth),
                is_pinned: false,
                lasted: u64::MAX,
            }],
            suspects: vec![suspect],
            busy_links: vec![BusyLink {
                ends: ends(nth),
                speed: Some(u64::MAX),
                is_saturated: false,
            }],
            speeds: counts(),
            funnel: u32::MAX,
            steppers: vec![Stepper {
                who: who(nth),
                ready: u8::MAX,
                is_awaited: false,
                stops: [Some(Stop {
                    is_behind: false,
                    quiet_for: i64::MIN,
                }); _],
                has_mates: false,
            }],
            held_up: [false; _],
            readiness: counts(),
        };
        clues.add(more, u64::MAX, u64::MAX);
    }
    clues
}

#[test]
fn the_worst_that_peers_can_say_fits_a_message_and_can_be_judged() {
    assert!(!judge(&worst_clues()).findings.is_empty());
    let message = Message::Reply(u64::MAX, Reply::Done(worst_clues().into()));
    assert!(serde_json::to_vec(&message).unwrap().len() < MAX_MESSAGE);
}

#[test]
fn a_peers_name_is_cut_short_and_commands_no_terminal() {
    let text = format!(
        r#"{{"rank":1,"pid":2,"host":"\u001b[2J{}"}}"#,
        "é".repeat(500)
    );
    let host = serde_json::from_str::<Who>(&text).unwrap().host;
    assert!(host.starts_with("?[2J") && host.len() <= 64, "{host}");
}
