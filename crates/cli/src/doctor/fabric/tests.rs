//! Rounds and diagnosis on a simulated fabric: 64 machines of 8 NICs, on a clock of its own.

use std::collections::BTreeSet;

use braid::probe::{Flow, Pace, Speed};

use super::super::devices::tests::healthy;
use super::super::local::Rank;
use super::rounds::Rounds;
use super::trial::*;
use super::*;

const RAILS: usize = 8;
const NICS: usize = 512;
const SPINES: u64 = 16;
const LINE_RATE: f32 = 50e9;
const LIMITS: Limits = Limits {
    flows: 4,
    time: Duration::from_secs(60),
};

/// One rank for each NIC, and each sees all the NICs of its machine.
fn ranks(machines: usize, rails: usize) -> Vec<Rank> {
    let rank = |number| {
        let mut rank = healthy(number / rails);
        let nic = |rail| braid::probe::Nic {
            name: format!("mlx5_{rail}"),
            address: Some([198, 18, rail as u8, (number / rails) as u8].into()),
            ..rank.survey.nics[0].clone()
        };
        rank.survey.nics = (0..rails).map(nic).collect();
        rank
    };
    (0..machines * rails).map(rank).collect()
}

fn hash(value: u64) -> u64 {
    let stir = |value: u64| (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    stir(stir(value)) >> 32
}

fn spine(from: usize, to: usize, label: u32) -> u64 {
    hash((from as u64) << 40 | (to as u64) << 20 | u64::from(label)) % SPINES
}

#[derive(Clone, Copy)]
struct Passage {
    from: usize,
    to: usize,
    label: u32,
    /// Other trials are running too.
    is_crowded: bool,
    is_patient: bool,
    now: Duration,
    /// From 0 to 99, anew for each flow.
    dice: u64,
}

impl Passage {
    fn touches(self, nic: usize) -> bool {
        self.from == nic || self.to == nic
    }

    fn spine(self) -> u64 {
        spine(self.from, self.to, self.label)
    }
}

fn at(share: f32) -> Fate {
    let rate = share * LINE_RATE;
    Fate::Passed(Speed {
        rate,
        ceiling: rate,
        retransmits: None,
    })
}

fn silent() -> Fate {
    Fate::Silent("no answer".into())
}

struct Simulation<F> {
    /// `None` for a flow that meets no trouble.
    trouble: F,
    now: Duration,
    flows: u32,
}

impl<F: Fn(Passage) -> Option<Fate>> Prober for Simulation<F> {
    fn run(&mut self, trials: &[Trial], pace: Pace) -> Result<Vec<Vec<Flow>>> {
        const SET_UP: Duration = Duration::from_millis(20);
        let mut flow = |trial: &Trial, label: Option<u32>| {
            self.flows += 1;
            let passage = Passage {
                from: trial.from,
                to: trial.to,
                label: label.unwrap_or(self.flows % 0xfffff + 1),
                is_crowded: trials.len() > 1,
                is_patient: pace.patience >= Duration::from_secs(1),
                now: self.now,
                dice: hash(self.flows.into()) % 100,
            };
            // In a crowd, flows share spines.
            let sharers = if passage.is_crowded {
                [1, 1, 1, 2, 2, 3, 5][passage.dice as usize % 7]
            } else {
                1
            };
            Flow {
                label: passage.label,
                ports: Some([0xc000 | passage.label as u16, 4791]),
                fate: (self.trouble)(passage).unwrap_or(at(1.0 / sharers as f32)),
            }
        };
        let run = |trial: &Trial| {
            trial
                .labels
                .iter()
                .map(|&label| flow(trial, label))
                .collect()
        };
        let results: Vec<Vec<_>> = trials.iter().map(run).collect();
        let waits = results.iter().flatten().any(is_lost);
        self.now += SET_UP + pace.window * LIMITS.flows as u32 + pace.patience * waits.into();
        Ok(results)
    }

    fn elapsed(&self) -> Duration {
        self.now
    }
}

fn probed(ranks: &[Rank], trouble: impl Fn(Passage) -> Option<Fate>) -> Probe {
    let mut simulation = Simulation {
        trouble,
        now: Duration::ZERO,
        flows: 0,
    };
    let probe = probe(&deal(ranks), LIMITS, &mut simulation).unwrap();
    assert!(
        probe.time < LIMITS.time.mul_f32(1.1),
        "{:?} of simulated time",
        probe.time
    );
    probe
}

fn probed_512(trouble: impl Fn(Passage) -> Option<Fate>) -> Probe {
    probed(&ranks(NICS / RAILS, RAILS), trouble)
}

/// Each fault or warning, with the NICs that it blames.
fn verdicts(probe: &Probe) -> Vec<(Kind, Vec<usize>)> {
    let serious = probe
        .findings
        .iter()
        .filter(|finding| finding.severity < Severity::Note);
    serious
        .map(|finding| {
            (
                finding.kind,
                finding.nics.iter().map(|nic| nic.rank).collect(),
            )
        })
        .collect()
}

fn witnessed_spines(finding: &Finding) -> BTreeSet<u64> {
    let flows = finding.flows.iter();
    flows
        .map(|flow| {
            spine(
                flow.from.nic.rank,
                flow.to.nic.rank,
                flow.flow_label.unwrap(),
            )
        })
        .collect()
}

#[test]
fn rounds_cover_each_direction_of_each_pair_once_and_use_no_nic_twice() {
    for (machines, rails) in [(64, 8), (7, 3), (1, 5), (2, 1)] {
        let sites = deal(&ranks(machines, rails));
        assert!(
            sites
                .iter()
                .map(|site| site.name.rank)
                .eq(0..machines * rails)
        );
        let rounds = Rounds::new(&sites);
        let mut covered = BTreeSet::new();
        for shift in rounds.shifts() {
            let (mut senders, mut receivers) = (BTreeSet::new(), BTreeSet::new());
            for (from, to) in rounds.pairs(shift) {
                assert!(senders.insert(from) && receivers.insert(to) && covered.insert((from, to)));
                assert!(from != to && (machines == 1 || from / rails != to / rails));
            }
        }
        let partners = if machines == 1 {
            rails - 1
        } else {
            (machines - 1) * rails
        };
        assert_eq!(covered.len(), sites.len() * partners);
        assert_eq!(rounds.shifts().len(), sites.len() - 1);
    }
}

#[test]
fn a_healthy_fabric_is_probed_whole_within_the_limit() {
    let probe = probed_512(|_| None);
    assert_eq!(probe.findings, []);
    assert_eq!(
        (probe.rounds, probe.pairs, probe.pairs_probed),
        (511, 512 * 504, 512 * 504)
    );
}

#[test]
fn a_busy_cluster_raises_no_alarm() {
    let starved = Speed {
        rate: LINE_RATE / 50.0,
        ceiling: LINE_RATE * 3.0,
        retransmits: None,
    };
    let probe = probed_512(|flow| match flow {
        _ if flow.touches(7) => Some(Fate::Passed(starved)),
        _ if flow.touches(99) && !flow.is_patient => Some(silent()),
        // Another job, which ends, or only meets us in the crowd.
        _ if flow.touches(200) && flow.is_crowded => Some(at(0.05)),
        Passage {
            dice: 0,
            is_patient: false,
            ..
        } => Some(silent()),
        Passage { dice: 1..8, .. } => Some(at(0.02)),
        _ => None,
    });
    assert_eq!(verdicts(&probe), []);
}

#[test]
fn a_load_that_slows_the_controls_too_accuses_nobody() {
    let ranks = ranks(4, 2);
    let is_loaded = |flow: Passage| flow.touches(3) || flow.now > Duration::from_millis(600);
    assert_eq!(
        verdicts(&probed(&ranks, |flow| is_loaded(flow).then(|| at(0.1)))),
        []
    );
}

#[test]
fn dead_and_slow_ports_and_paths_are_told_apart_all_at_once() {
    let probe = probed_512(|flow| match flow {
        _ if flow.touches(77) || flow.spine() == 5 => Some(silent()),
        _ if flow.touches(400) => Some(Fate::OnlySmall),
        _ if flow.to == 300 => Some(at(0.2)),
        _ if flow.spine() == 9 => Some(at(0.1)),
        _ => None,
    });
    let expected = [
        (Kind::DeadPort, vec![77]),
        (Kind::DeadPort, vec![400]),
        (Kind::DeadPath, vec![]),
        (Kind::SlowPort, vec![300]),
        (Kind::SlowPath, vec![]),
    ];
    assert_eq!(verdicts(&probe), expected);
    let findings = &probe.findings;
    assert!(
        findings[0]
            .summary
            .starts_with("node9/mlx5_5 (rank 77) has a link but")
    );
    assert!(findings[1].remedy.contains("MTU"));
    assert_eq!(witnessed_spines(&findings[2]), [5].into());
    assert!(
        findings[3]
            .summary
            .contains("it receives at 80.0 Gb/s, where others reach 400 Gb/s"),
        "{}",
        findings[3].summary
    );
    assert_eq!(witnessed_spines(&findings[4]), [9].into());
}

#[test]
fn an_unrouted_rail_is_one_finding_and_its_pairs_are_soon_left_alone() {
    let on_rail = |nic| nic % RAILS == 3;
    let probe = probed_512(|flow| (on_rail(flow.from) != on_rail(flow.to)).then(silent));
    assert_eq!(verdicts(&probe), [(Kind::UnroutedRail, vec![])]);
    assert!(
        probe.findings[0]
            .summary
            .ends_with("[mlx5_3 on 64 machines]"),
        "{:?}",
        probe.findings
    );
    assert!(probe.pairs_probed < probe.pairs * 4 / 5);
}

#[test]
fn rails_that_are_meant_to_be_apart_hide_no_dead_port() {
    let mut ranks = ranks(NICS / RAILS, RAILS);
    let given = super::super::local::Given {
        text: "0".into(),
        source: String::new(),
    };
    for rank in &mut ranks {
        rank.given.insert("NCCL_CROSS_NIC".into(), given.clone());
    }
    let probe = probed(&ranks, |flow| {
        (flow.from % RAILS != flow.to % RAILS || flow.touches(130)).then(silent)
    });
    assert_eq!(verdicts(&probe), [(Kind::DeadPort, vec![130])]);
    assert!(
        probe.findings[1]
            .summary
            .starts_with("the NICs form 8 rails")
    );
}

#[test]
fn machines_behind_a_lost_uplink_are_one_finding() {
    let is_behind = |nic| (16..48).contains(&nic);
    let probe = probed_512(|flow| (is_behind(flow.from) != is_behind(flow.to)).then(silent));
    assert_eq!(verdicts(&probe), [(Kind::SplitFabric, vec![])]);
    assert!(
        probe.findings[0]
            .summary
            .ends_with("on node2, node3, node4, node5]")
    );
}

#[test]
fn one_bad_pair_among_them_all_is_found_and_no_port_is_blamed() {
    for (fate, kind) in [(silent(), Kind::DeadPath), (at(0.01), Kind::SlowPath)] {
        let probe = probed_512(|flow| (flow.touches(5) && flow.touches(500)).then(|| fate.clone()));
        assert_eq!(verdicts(&probe), [(kind, vec![])]);
        assert_eq!(probe.findings[0].ranks, [5, 500]);
    }
}

#[test]
fn small_jobs_blame_only_what_they_can_tell() {
    let with_bad_nic = |nics, fate: Fate| {
        verdicts(&probed(&ranks(nics, 1), |flow| {
            flow.touches(1).then(|| fate.clone())
        }))
    };
    assert_eq!(with_bad_nic(2, silent()), [(Kind::SplitFabric, vec![])]);
    assert_eq!(with_bad_nic(2, at(0.1)), []);
    assert_eq!(with_bad_nic(3, silent()), [(Kind::DeadPort, vec![1])]);
    assert_eq!(with_bad_nic(3, at(0.1)), [(Kind::SlowPort, vec![1])]);
    assert_eq!(
        with_bad_nic(3, Fate::Untried("no memory".into())),
        [(Kind::ProbeIncomplete, vec![])]
    );
}

#[test]
fn on_tcp_a_third_of_the_rate_is_slow_only_where_no_processor_explains_it() {
    let mut ranks = ranks(4, 1);
    for rank in &mut ranks {
        rank.survey.nics[0].medium = braid::probe::Medium::Tcp;
    }
    let verdicts_at = |usual: f32| {
        let rate = |flow: Passage| if flow.touches(2) { usual / 3.0 } else { usual };
        verdicts(&probed(&ranks, |flow| Some(at(rate(flow) / LINE_RATE))))
    };
    assert_eq!(verdicts_at(3e9), []);
    assert_eq!(verdicts_at(120e6), [(Kind::SlowPort, vec![2])]);
}

#[test]
fn a_slower_kind_of_nic_is_compared_with_its_own_kind() {
    let mut ranks = ranks(4, 2);
    ranks
        .iter_mut()
        .for_each(|rank| rank.survey.nics[1].megabits = 100_000);
    let probe = probed(&ranks, |flow| {
        (flow.from % 2 + flow.to % 2 > 0).then(|| at(0.25))
    });
    assert_eq!(probe.findings, []);
}

#[test]
fn a_fabric_too_large_for_the_limit_is_sampled_and_says_so() {
    let limits = Limits {
        time: Duration::from_secs(2),
        ..LIMITS
    };
    let trouble = |flow: Passage| flow.touches(11).then(silent);
    let mut simulation = Simulation {
        trouble,
        now: Duration::ZERO,
        flows: 0,
    };
    let probe = probe(&deal(&ranks(64, RAILS)), limits, &mut simulation).unwrap();
    assert_eq!(verdicts(&probe), [(Kind::DeadPort, vec![11])]);
    assert!(
        probe.rounds < 50
            && probe.findings[1]
                .summary
                .starts_with("the time ran out with")
    );
}

/// `UPDATE_DOCS=1` rewrites the files. Within one format, fields may only be added.
#[test]
fn the_report_is_as_pinned() {
    let mut ranks = ranks(3, 1);
    for rank in &mut ranks {
        (rank.survey.policy, rank.survey.lanes) = ("adaptive".into(), 4);
        rank.survey.lanes_on_demand = true;
        rank.survey.limits = braid::probe::LaneLimits {
            descriptors: 1024,
            ports: 28_232,
            queue_pairs: Some(131_072),
            lanes: 65_536,
            extra_lanes: 384,
        };
        let (path, name) = ("/usr/lib/libnccl-net-braid.so".into(), "braid".into());
        rank.library = Some(super::super::local::Library {
            path,
            name,
            table: 12,
        });
    }
    let mut probe = probed(&ranks, |flow| flow.touches(2).then(|| at(0.1)));
    probe.counters[2].insert("rx_pause".into(), 812);
    let report = super::super::Report::new(&ranks, Some(probe), Severity::Warning);
    let json = serde_json::to_string_pretty(&report).unwrap() + "\n";
    for (kind, made) in [
        ("json", json),
        ("txt", super::super::text::render(&report, false)),
    ] {
        let file = format!(
            "{}/tests/doctor/report-1.{kind}",
            env!("CARGO_MANIFEST_DIR")
        );
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&file, &made).unwrap();
        }
        assert_eq!(made, std::fs::read_to_string(file).unwrap());
    }
}
