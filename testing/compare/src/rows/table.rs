//! What is compared. To add a comparison, add a row.

use braid_faults::End;
use braid_real_nccl::{Death, Operation, Weather};

use super::{Figure, Measure, Row, Target};
use crate::counted::{Traffic, Workload};
use crate::crowd::Crowd::{Busy, Idle, Passing};
use crate::disturbed::Trial;
use crate::ground::Ground;
use crate::jobs::{self, DRAWN};
use crate::nic_loss::NicLoss;
use crate::operations::Collective::{Allreduce, Barrier};
use crate::operations::OneSided::{Atomic, Get, Put};
use crate::peer::*;
use crate::scale::Cost::*;
use crate::scale::Doing::*;
use crate::scale::Scale::{Loss, Quiet};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const UNEVEN: Ground = Ground::SoftFabric("240,240,240,60");
const EQUAL: Ground = Ground::SoftFabric("240,240,240,240");
const INSTANT: Ground = Ground::SoftFabric("unlimited");
const CARDS: Ground = Ground::Cards("unlimited");
const DISTANT: Ground = Ground::Delayed("unlimited", 2);
const FAR: Ground = Ground::Delayed("240,240,240,240", 5000);
/// 100 Gb/s in all.
const PORT: Ground = Ground::Delayed("3125,3125,3125,3125", 2);
const RAGGED: Ground = Ground::SoftFabric("300,30,150,90");
const HASHED: Ground = Ground::Hashed("240,240,240,240");
const SPINES: Ground = Ground::Spines("240,240,240,240");
const APART: Ground = Ground::Apart("240,240,240,240");
const FUSED: Ground = Ground::Fused("240,240,240,240");
const UNEQUAL: Ground = Ground::Fused("240,120");
// A quarter of the rates, because two cores also have to do the routing.
const NS_UNEVEN: Ground = Ground::Namespaces("60,60,60,15");
const NS_RAGGED: Ground = Ground::Namespaces("75,7.5,37.5,22.5");
const ROUTED: Ground = Ground::Routed("2000,2000,2000,2000");
const NS_EQUAL: Ground = Ground::Namespaces("60,60,60,60");
/// Each new stream gets the next path, so a flow is capped, and sixteen reach the machine's limit.
const CAPPED: Ground = Ground::Namespaces("25,25,25,25,25,25,25,25,25,25,25,25,25,25,25,25");

const SPLIT: Settings = &[
    ("NCCL_IB_QPS_PER_CONNECTION", "4"),
    ("NCCL_IB_SPLIT_DATA_ON_QPS", "1"),
    ("NCCL_BRAID_LANES", "4"),
    ("NCCL_BRAID_POLICY", "cast"),
];
/// Whole messages: net_ib rotates them, and braid follows its tokens.
const TOKENS: Settings = &[
    ("NCCL_IB_QPS_PER_CONNECTION", "4"),
    ("NCCL_IB_SPLIT_DATA_ON_QPS", "0"),
    ("NCCL_BRAID_LANES", "4"),
    ("NCCL_BRAID_POLICY", "cast"),
];
const LANES_128: Settings = &[("NCCL_BRAID_LANES", "128")];
const ONE_THREAD: Settings = &[("NCCL_SOCKET_NTHREADS", "1"), ("NCCL_BRAID_LANES", "4")];
const DEFAULTS: Settings = &[];

const SMALL: Traffic = Traffic {
    size: 64,
    group: 1,
    in_flight: 1,
    connections: 1,
    paced: false,
    in_turn: false,
};
const FLOOD: Traffic = Traffic {
    in_flight: 8,
    ..SMALL
};
const IN_TURN: Traffic = Traffic {
    in_turn: true,
    ..FLOOD
};
const CROWD: Traffic = Traffic {
    connections: 256,
    ..SMALL
};

const TCP_SIZES: &[&str] = &["tcp-64", "tcp-4k", "tcp-128k", "tcp-512k", "tcp-4m"];
const TURN_SIZES: &[&str] = &[
    "turn-64",
    "turn-4k",
    "turn-24k",
    "turn-128k",
    "turn-512k",
    "turn-4m",
];

#[rustfmt::skip]
pub const ROWS: &[Row] = {
    use Figure::*;
    use Ground::{Isolated, Loopback};
    use Workload::*;
    use Measure::*;
    use Target::*;
    use Trial::*;
    use End::*;
    use Ground::{Hashed, Namespaces, SoftFabric};
    &[
        row("nccl-uneven-allreduce",    SoftFabric("30,30,30,6"),  share(Operation::Allreduce, 8, 2),  NET_IB_TUNED, DEFAULTS, Some(Reaches(90.0))),
        row("nccl-uneven-broadcast",    SoftFabric("30,30,30,6"),  share(Operation::Broadcast, 6, 2),  NET_IB_TUNED, DEFAULTS, Some(Reaches(90.0))),
        row("nccl-ragged-allreduce",    SoftFabric("45,20,8,37"),  share(Operation::Allreduce, 8, 2),  NET_IB_TUNED, DEFAULTS, Some(Reaches(90.0))),
        row("nccl-ragged-sendrecv",     SoftFabric("75,8,37,22"),  share(Operation::SendRecv, 8, 2),   NET_IB_TUNED, DEFAULTS, Some(Reaches(90.0))),
        row("nccl-ragged-many",         SoftFabric("45,20,8,37"),  share(Operation::Allreduce, 8, 16), NET_IB_TUNED, DEFAULTS, Some(Reaches(90.0))),
        row("nccl-drawn-defaults",      SoftFabric(DRAWN),         drawn(false),                       NET_IB_ANY,   DEFAULTS, None),
        row("nccl-drawn-lanes",         SoftFabric(DRAWN),         drawn(true),                        NET_IB_ANY,   DEFAULTS, Some(Reaches(90.0))),
        row("nccl-hashed",              Hashed("30,30,30,30"),     share(Operation::Allreduce, 8, 2),  NET_IB_TUNED, DEFAULTS, None),
        row("nccl-equal",               SoftFabric("30,30,30,30"), share(Operation::Allreduce, 8, 2),  NET_IB_TUNED, DEFAULTS, Some(AtLeast(0.98))),
        row("nccl-one-path",            SoftFabric("120"),         share(Operation::Allreduce, 8, 2),  NET_IB,       DEFAULTS, Some(AtLeast(0.98))),
        row("nccl-netns-uneven",        Namespaces("30,30,30,6"),  share(Operation::Allreduce, 8, 2),  SOCKET_4,     DEFAULTS, Some(Reaches(90.0))),
        row("nccl-netns-drawn",         Namespaces(DRAWN),         drawn(true),                        SOCKET_ANY,   DEFAULTS, Some(Reaches(90.0))),
        row("nccl-silent",              SoftFabric("30,30,30,30"), Job(jobs::Trial::Stall(2)),         NET_IB_4,     DEFAULTS, None),
        row("nccl-silent-many",         Hashed("30,30,30,30"),     Job(jobs::Trial::Stall(16)),        NET_IB_4,     DEFAULTS, None),
        row("nccl-one-slow",            SoftFabric("30,30,30,30"), congested(Weather::OneSlow, 16),    NET_IB_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-all-slow",            SoftFabric("30,30,30,30"), congested(Weather::AllSlow, 16),    NET_IB_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-throttled",           SoftFabric("30,30,30,30"), congested(Weather::Throttled, 2),   NET_IB_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-paused",              SoftFabric("30,30,30,30"), congested(Weather::Paused, 16),     NET_IB_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-netns-one-slow",      Namespaces("30,30,30,30"), congested(Weather::OneSlow, 2),     SOCKET_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-netns-all-slow",      Namespaces("30,30,30,30"), congested(Weather::AllSlow, 16),    SOCKET_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-netns-lossy",         Namespaces("30,30,30,30"), congested(Weather::Lossy, 2),       SOCKET_4,     DEFAULTS, Some(AtMost(1.1))),
        row("nccl-after-load",          SoftFabric("45,20,8,37"),  after_load(Operation::Allreduce, 8), NET_IB_TUNED, DEFAULTS, Some(Reaches(90.0))),
        row("nccl-nic-port-2",               INSTANT,  nic(NicLoss::Stall(Death::PortDown), 2), NET_IB,         DEFAULTS, Some(Within(20.0))),
        row("nccl-nic-port-4",               INSTANT,  nic(NicLoss::Stall(Death::PortDown), 4), NET_IB,         DEFAULTS, Some(Within(20.0))),
        row("nccl-nic-fatal-2",              INSTANT,  nic(NicLoss::Stall(Death::Fatal), 2), NET_IB,         DEFAULTS, Some(Within(20.0))),
        row("nccl-nic-silent-2",             INSTANT,  nic(NicLoss::Stall(Death::Silent), 2), NET_IB,         DEFAULTS, Some(Within(100.0))),
        row("nccl-nic-silent-4",             INSTANT,  nic(NicLoss::Stall(Death::Silent), 4), NET_IB,         DEFAULTS, Some(Within(100.0))),
        row("nccl-nic-dead-2",               INSTANT,  nic(NicLoss::Bandwidth, 2),                   NET_IB,         DEFAULTS, Some(AtLeast(0.9))),
        row("nccl-nic-dead-4",               INSTANT,  nic(NicLoss::Bandwidth, 4),                   NET_IB,         DEFAULTS, Some(AtLeast(0.9))),
        row("nccl-nic-return-port",          INSTANT,  nic(NicLoss::Return(Death::PortDown), 2), NET_IB,         DEFAULTS, Some(Within(5000.0))),
        row("nccl-nic-return-silent",        INSTANT,  nic(NicLoss::Return(Death::Silent), 4), NET_IB,         DEFAULTS, Some(Within(5000.0))),
        row("nccl-nic-flap-port",            INSTANT,  nic(NicLoss::Flapping(Death::PortDown), 4), NET_IB,         DEFAULTS, Some(Within(100.0))),
        row("nccl-nic-flap-silent",          INSTANT,  nic(NicLoss::Flapping(Death::Silent), 2), NET_IB,         DEFAULTS, Some(Within(100.0))),
        row("nccl-start-verbs",         INSTANT,  Job(jobs::Trial::Start),                      NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("nccl-start-tcp",           Loopback, Job(jobs::Trial::Start),                      SOCKET,         DEFAULTS, Some(AtMost(1.0))),
        row("nccl-tcp-allreduce-1k",    Loopback, speed(Operation::Allreduce, KIB),             SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-allreduce-64k",   Loopback, speed(Operation::Allreduce, 64 * KIB),        SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-allreduce-1m",    Loopback, speed(Operation::Allreduce, MIB),             SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-allreduce-64m",   Loopback, speed(Operation::Allreduce, 64 * MIB),        SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-alltoall-1k",     Loopback, speed(Operation::AllToAll, KIB),              SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-alltoall-64k",    Loopback, speed(Operation::AllToAll, 64 * KIB),         SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-alltoall-1m",     Loopback, speed(Operation::AllToAll, MIB),              SOCKET,         DEFAULTS, Some(AtLeast(1.0))),
        row("nccl-tcp-alltoall-64m",    Loopback, speed(Operation::AllToAll, 64 * MIB),         SOCKET,         DEFAULTS, Some(AtLeast(1.0))),

        row("checked-split-512k",   EQUAL,    CheckedBandwidth(512 * KIB), NET_IB,      SPLIT,    None),
        row("checked-2.21-64k",     EQUAL,    CheckedBandwidth(64 * KIB),  NET_IB_2_21, TOKENS,   None),
        row("uneven-split-512k",    UNEVEN,   Bandwidth(512 * KIB),        NET_IB,      SPLIT,    Some(AtLeast(1.5))),
        row("uneven-tokens-64k",    UNEVEN,   Bandwidth(64 * KIB),         NET_IB,      TOKENS,   Some(AtLeast(1.5))),
        row("uneven-tokens-512k",   UNEVEN,   Bandwidth(512 * KIB),        NET_IB,      TOKENS,   Some(AtLeast(1.5))),
        row("equal-split-512k",     EQUAL,    Bandwidth(512 * KIB),        NET_IB,      SPLIT,    Some(AtLeast(0.98))),
        row("equal-tokens-64k",     EQUAL,    Bandwidth(64 * KIB),         NET_IB,      TOKENS,   Some(AtLeast(0.98))),
        row("equal-tokens-512k",    EQUAL,    Bandwidth(512 * KIB),        NET_IB,      TOKENS,   Some(AtLeast(0.98))),
        row("equal-mixed-512k",     EQUAL,    BandwidthAfterSmall(512 * KIB), NET_IB,   TOKENS,   Some(AtLeast(0.97))),
        row("uneven-mixed-512k",    UNEVEN,   BandwidthAfterSmall(512 * KIB), NET_IB,   TOKENS,   Some(AtLeast(1.5))),

        row("instructions-2.21-64",     INSTANT,  per_message(SMALL),                           NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-64",     INSTANT,  per_message(SMALL),                           NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-flood-64", INSTANT,  per_message(FLOOD),                           NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-flood-64", INSTANT,  per_message(FLOOD),                           NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-turn-64", INSTANT,  per_message(IN_TURN),                         NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-turn-64", INSTANT,  per_message(IN_TURN),                         NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-group",  INSTANT,  per_message(Traffic { group: 8, ..SMALL }),   NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-group",  INSTANT,  per_message(Traffic { group: 8, ..SMALL }),   NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-lone-4k", PORT,     per_message(large(4 * KIB, 1)),               NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-lone-4k", PORT,     per_message(large(4 * KIB, 1)),               NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-24k",    PORT,     per_message(large(24 * KIB, 8)),              NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-24k",    PORT,     per_message(large(24 * KIB, 8)),              NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-128k",   PORT,     per_message(large(128 * KIB, 8)),             NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-128k",   PORT,     per_message(large(128 * KIB, 8)),             NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-512k",   PORT,     per_message(large(512 * KIB, 8)),             NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-512k",   PORT,     per_message(large(512 * KIB, 8)),             NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-4m",     PORT,     per_message(large(4 * MIB, 8)),               NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-4m",     PORT,     per_message(large(4 * MIB, 8)),               NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-recorded", PORT,     Instructions(Plugin, Recorded),               NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-recorded", PORT,     Instructions(Plugin, Recorded),               NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-2.21-whole",  DISTANT,  per_message(large(512 * KIB, 1)),             NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.32-whole",  DISTANT,  per_message(large(512 * KIB, 1)),             NET_IB,         DEFAULTS, Some(AtMost(0.5))),
        row("instructions-lone-512k",   PORT,     per_message(large(512 * KIB, 1)),             NET_IB_SPLIT,   DEFAULTS, Some(AtMost(0.5))),
        row("hosted-2.21-64",           INSTANT,  Instructions(WithHost, Direct(64)),           NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("hosted-2.32-64",           INSTANT,  Instructions(WithHost, Direct(64)),           NET_IB,         DEFAULTS, None),
        row("test-send-2.21",           INSTANT,  unsuccessful(Sender),                         NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("test-send-2.32",           INSTANT,  unsuccessful(Sender),                         NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("test-receive-2.21",        INSTANT,  unsuccessful(Receiver),                       NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("test-receive-2.32",        INSTANT,  unsuccessful(Receiver),                       NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("growth-lanes",             INSTANT,  per_message(SMALL),                           FOUR_LANES,     LANES_128, Some(AtMost(1.5))),
        row("growth-connections",       INSTANT,  per_message(CROWD),                           ONE_CONNECTION, DEFAULTS, Some(AtMost(1.5))),
        row("telemetry-64",             INSTANT,  per_message(SMALL),                           NO_TELEMETRY,   DEFAULTS, Some(AtMost(1.03))),
        row("telemetry-128k",           PORT,     per_message(large(128 * KIB, 8)),             NO_TELEMETRY,   DEFAULTS, Some(AtMost(1.03))),
        row("register-2.21-10",         INSTANT,  Instructions(Plugin, Registration(10)),       NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("register-2.32-10",         INSTANT,  Instructions(Plugin, Registration(10)),       NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("instructions-standby-64",  CARDS,    per_message(SMALL),                           NO_STANDBY,     DEFAULTS, Some(AtMost(1.02))),
        row("register-standby-10",      CARDS,    Instructions(Plugin, Registration(10)),       NO_STANDBY,     DEFAULTS, None),
        row("register-2.21-10k",        INSTANT,  Instructions(Plugin, Registration(10_000)),   NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("register-2.32-10k",        INSTANT,  Instructions(Plugin, Registration(10_000)),   NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("flush-2.32",               INSTANT,  Instructions(Plugin, Flush),                  NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("doorbells-64",             INSTANT,  Doorbells(SMALL),                             NET_IB,         DEFAULTS, Some(Within(2.25))),
        row("doorbells-flood-64",       INSTANT,  Doorbells(FLOOD),                             NET_IB,         DEFAULTS, Some(Within(1.5))),
        row("doorbells-turn-64",        INSTANT,  Doorbells(IN_TURN),                           NET_IB,         DEFAULTS, Some(Within(1.5))),
        row("doorbells-128k",           PORT,     Doorbells(large(128 * KIB, 8)),               NET_IB,         DEFAULTS, Some(Within(1.5))),
        row("latency-2.21-8",           DISTANT,  Latency(8),                                   NET_IB_2_21,    DEFAULTS, Some(AtMost(1.0))),
        row("latency-2.32-8",           DISTANT,  Latency(8),                                   NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("latency-2.32-4k",          DISTANT,  Latency(4 * KIB),                             NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("latency-2.32-128k",        DISTANT,  Latency(128 * KIB),                           NET_IB,         DEFAULTS, Some(AtMost(1.0))),
        row("far-4k",                   FAR,      Bandwidth(4 * KIB),                           NET_IB,         DEFAULTS, Some(AtLeast(0.98))),
        row("idle-verbs",               INSTANT,  Crowd(Idle(1000)),                            NET_IB,         DEFAULTS, Some(Within(0.5))),
        row("open-verbs",               INSTANT,  Crowd(Passing(100)),                          NET_IB,         DEFAULTS, None),

        row("tcp-64",                   Loopback, Bandwidth(64),                                SOCKET,         DEFAULTS, Some(AtLeast(2.0))),
        row("tcp-4k",                   Loopback, Bandwidth(4 * KIB),                           SOCKET,         DEFAULTS, Some(AtLeast(2.0))),
        row("tcp-128k",                 Loopback, Bandwidth(128 * KIB),                         SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("tcp-512k",                 Loopback, Bandwidth(512 * KIB),                         SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("tcp-4m",                   Loopback, Bandwidth(4 * MIB),                           SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("tcp-mean",                 Loopback, MeanOf(TCP_SIZES),                            SOCKET,         DEFAULTS, Some(AtLeast(1.5))),
        row("turn-64",                  Loopback, BandwidthInTurn(64),                          SOCKET,         DEFAULTS, Some(AtLeast(2.0))),
        row("turn-4k",                  Loopback, BandwidthInTurn(4 * KIB),                     SOCKET,         DEFAULTS, Some(AtLeast(2.0))),
        row("turn-24k",                 Loopback, BandwidthInTurn(24 * KIB),                    SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("turn-128k",                Loopback, BandwidthInTurn(128 * KIB),                   SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("turn-512k",                Loopback, BandwidthInTurn(512 * KIB),                   SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("turn-4m",                  Loopback, BandwidthInTurn(4 * MIB),                     SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("turn-mean",                Loopback, MeanOf(TURN_SIZES),                           SOCKET,         DEFAULTS, Some(AtLeast(1.5))),
        row("workers-1m",               Loopback, HelperTime(MIB),                              SOCKET,         ONE_THREAD, Some(AtMost(1.0))),
        row("workers-8m",               Loopback, HelperTime(8 * MIB),                          SOCKET,         ONE_THREAD, Some(AtMost(1.0))),
        row("workers-rate-1m",          Loopback, Bandwidth(MIB),                               SOCKET,         ONE_THREAD, None),
        row("idle-tcp",                 Loopback, Crowd(Idle(1000)),                            SOCKET,         DEFAULTS, Some(Within(0.5))),
        row("open-tcp",                 Loopback, Crowd(Passing(100)),                          SOCKET,         DEFAULTS, None),
        row("busy-tcp-4k",              Loopback, Crowd(Busy(256, 4 * KIB)),                    SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("busy-tcp-128k",            Loopback, Crowd(Busy(256, 128 * KIB)),                  SOCKET,         DEFAULTS, Some(AtLeast(0.97))),
        row("tcp-latency-8",            Loopback, Latency(8),                                   SOCKET,         DEFAULTS, Some(AtMost(1.05))),
        row("tcp-bare-512k",            Loopback, Bandwidth(512 * KIB),                         BARE_LOOP,      DEFAULTS, Some(AtLeast(0.9))),
        row("tcp-capped-512k",          CAPPED,   Stream(CappedShare, 512 * KIB),               SOCKET_TUNED,   DEFAULTS, Some(AtLeast(1.0))),

        row("put-verbs-1m",             EQUAL,    OneSided(Put, MIB),                           TWO_SIDED,      DEFAULTS, Some(AtLeast(0.95))),
        row("put-uneven-1m",            UNEVEN,   PutShare(MIB),                                TWO_SIDED,      DEFAULTS, Some(Reaches(90.0))),
        row("put-tcp-1m",               Loopback, OneSided(Put, MIB),                           TWO_SIDED,      DEFAULTS, Some(AtLeast(0.95))),
        row("put-ucx-256",              Isolated, OneSided(Put, 256),                           UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("put-ucx-64k",              Isolated, OneSided(Put, 64 * KIB),                      UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("put-ucx-1m",               Isolated, OneSided(Put, MIB),                           UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("get-ucx-256",              Isolated, OneSided(Get, 256),                           UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("get-ucx-64k",              Isolated, OneSided(Get, 64 * KIB),                      UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("get-ucx-1m",               Isolated, OneSided(Get, MIB),                           UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("atomic-ucx",               Isolated, OneSided(Atomic, 8),                          UCX,            DEFAULTS, Some(AtLeast(1.0))),
        row("mpi-barrier-2",            Loopback, Collective(Barrier, 2),                       OPEN_MPI,       DEFAULTS, Some(AtMost(1.0))),
        row("mpi-allreduce-2",          Loopback, Collective(Allreduce, 2),                     OPEN_MPI,       DEFAULTS, Some(AtMost(1.0))),
        row("mpi-barrier-4",            Loopback, Collective(Barrier, 4),                       OPEN_MPI,       DEFAULTS, Some(AtMost(1.0))),
        row("mpi-allreduce-4",          Loopback, Collective(Allreduce, 4),                     OPEN_MPI,       DEFAULTS, Some(AtMost(1.0))),
        row("mpi-barrier-8",            Loopback, Collective(Barrier, 8),                       OPEN_MPI,       DEFAULTS, Some(AtMost(1.0))),
        row("mpi-allreduce-8",          Loopback, Collective(Allreduce, 8),                     OPEN_MPI,       DEFAULTS, Some(AtMost(1.0))),

        row("share-uneven-128k",    UNEVEN,    Stream(Share, 128 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-uneven-512k",    UNEVEN,    Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-ragged-128k",    RAGGED,    Stream(Share, 128 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-ragged-512k",    RAGGED,    Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("cast-uneven-128k",     UNEVEN,    Stream(Share, 128 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("cast-uneven-512k",     UNEVEN,    Stream(Share, 512 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("cast-ragged-128k",     RAGGED,    Stream(Share, 128 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("cast-ragged-512k",     RAGGED,    Stream(Share, 512 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("share-equal-128k",     EQUAL,     Stream(Share, 128 * KIB),          NET_IB_4, DEFAULTS, Some(AtLeast(0.98))),
        row("share-equal-512k",     EQUAL,     Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(AtLeast(0.98))),
        row("share-fused",          UNEQUAL,   Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-hashed",         HASHED,    Stream(MeanShare, 512 * KIB),      NET_IB_4, DEFAULTS, Some(Reaches(85.0))),
        row("fault-slowdown",       EQUAL,     Stream(Slowdown, 512 * KIB),       NET_IB_4, DEFAULTS, Some(Within(50.0))),
        row("fault-speedup",        EQUAL,     Stream(Speedup, 512 * KIB),        NET_IB_4, DEFAULTS, Some(Within(50.0))),
        row("fault-silent",         EQUAL,     Stream(Silence, 512 * KIB),        NET_IB_4, DEFAULTS, Some(Within(100.0))),
        row("fault-lost-acks",      EQUAL,     Stream(LostAcks, 512 * KIB),       NET_IB_4, DEFAULTS, Some(Within(100.0))),
        row("fault-port-event",     FUSED,     Stream(PortDown, 512 * KIB),       NET_IB_4, DEFAULTS, Some(Within(20.0))),
        row("fault-return",         EQUAL,     Stream(Return, 512 * KIB),         NET_IB_4, DEFAULTS, Some(Within(2000.0))),
        row("fault-kill-sender",    EQUAL,     Stream(Kill(Sender), 512 * KIB),   NET_IB_4, DEFAULTS, Some(Within(100.0))),
        row("fault-kill-receiver",  EQUAL,     Stream(Kill(Receiver), 512 * KIB), NET_IB_4, DEFAULTS, Some(Within(100.0))),
        row("fault-none-loaded",    EQUAL,     Stream(Fences, 512 * KIB),         CAST,     DEFAULTS, Some(Within(0.0))),
        row("outage-5s",            APART,     Stream(Outage(5), 512 * KIB),      NET_IB_4, DEFAULTS, Some(Within(5000.0))),
        row("outage-30s",           APART,     Stream(Outage(30), 512 * KIB),     NET_IB_4, DEFAULTS, Some(Within(5000.0))),
        row("outage-120s",          APART,     Stream(Outage(120), 512 * KIB),    NET_IB_4, DEFAULTS, Some(Within(5000.0))),
        row("netns-uneven-128k",    NS_UNEVEN, Stream(Share, 128 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-uneven-512k",    NS_UNEVEN, Stream(Share, 512 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-ragged-128k",    NS_RAGGED, Stream(Share, 128 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-ragged-512k",    NS_RAGGED, Stream(Share, 512 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-silent",         NS_EQUAL,  Stream(Silence, 512 * KIB),        SOCKET_4, DEFAULTS, Some(Within(500.0))),
        row("netns-return",         NS_EQUAL,  Stream(Return, 512 * KIB),         SOCKET_4, DEFAULTS, Some(Within(5000.0))),

        row("quiet-verbs-256-queue-pairs",    SPINES,   Scale(Quiet(256, QueuePairs)),     NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-256-descriptors",    SPINES,   Scale(Quiet(256, Descriptors)),    NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-256-ports",          SPINES,   Scale(Quiet(256, Ports)),          NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-256-memory",         SPINES,   Scale(Quiet(256, Kibibytes)),      NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-256-time",           SPINES,   Scale(Quiet(256, Microseconds)),   NET_IB_ROCE, DEFAULTS, Some(AtMost(0.5))),
        row("quiet-verbs-2000-queue-pairs",   SPINES,   Scale(Quiet(2000, QueuePairs)),    NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-2000-descriptors",   SPINES,   Scale(Quiet(2000, Descriptors)),   NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-2000-ports",         SPINES,   Scale(Quiet(2000, Ports)),         NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-2000-memory",        SPINES,   Scale(Quiet(2000, Kibibytes)),     NET_IB_ROCE, DEFAULTS, Some(AtMost(1.1))),
        row("quiet-verbs-2000-time",          SPINES,   Scale(Quiet(2000, Microseconds)),  NET_IB_ROCE, DEFAULTS, Some(AtMost(0.5))),
        row("quiet-tcp-256-descriptors",      Loopback, Scale(Quiet(256, Descriptors)),    SOCKET,      DEFAULTS, Some(AtMost(1.1))),
        row("quiet-tcp-256-ports",            Loopback, Scale(Quiet(256, Ports)),          SOCKET,      DEFAULTS, Some(AtMost(1.1))),
        row("quiet-tcp-256-memory",           Loopback, Scale(Quiet(256, Kibibytes)),      SOCKET,      DEFAULTS, Some(AtMost(1.1))),
        row("quiet-tcp-256-time",             Loopback, Scale(Quiet(256, Microseconds)),   SOCKET,      DEFAULTS, None),
        row("quiet-tcp-2000-descriptors",     Loopback, Scale(Quiet(2000, Descriptors)),   SOCKET,      DEFAULTS, Some(AtMost(1.1))),
        row("quiet-tcp-2000-ports",           Loopback, Scale(Quiet(2000, Ports)),         SOCKET,      DEFAULTS, Some(AtMost(1.1))),
        row("quiet-tcp-2000-memory",          Loopback, Scale(Quiet(2000, Kibibytes)),     SOCKET,      DEFAULTS, Some(AtMost(1.1))),
        row("quiet-tcp-2000-time",            Loopback, Scale(Quiet(2000, Microseconds)),  SOCKET,      DEFAULTS, None),

        row("spine-verbs-32-1",               SPINES,   Scale(Loss(32, 1, Streaming)),     NET_IB_ROCE, DEFAULTS, Some(Within(150.0))),
        row("spine-verbs-32-2",               SPINES,   Scale(Loss(32, 2, Streaming)),     NET_IB_ROCE, DEFAULTS, Some(Within(150.0))),
        row("spine-verbs-32-3",               SPINES,   Scale(Loss(32, 3, Streaming)),     NET_IB_ROCE, DEFAULTS, Some(Within(150.0))),
        row("spine-verbs-32-3-resting",       SPINES,   Scale(Loss(32, 3, Resting)),       NET_IB_ROCE, DEFAULTS, Some(Within(150.0))),
        row("spine-verbs-32-3-opening",       SPINES,   Scale(Loss(32, 3, Opening)),       NET_IB_ROCE, DEFAULTS, Some(Within(150.0))),
        row("spine-verbs-256-1",              SPINES,   Scale(Loss(256, 1, Streaming)),    NET_IB_ROCE, DEFAULTS, Some(Within(300.0))),
        row("spine-verbs-256-2",              SPINES,   Scale(Loss(256, 2, Streaming)),    NET_IB_ROCE, DEFAULTS, Some(Within(300.0))),
        row("spine-verbs-256-3",              SPINES,   Scale(Loss(256, 3, Streaming)),    NET_IB_ROCE, DEFAULTS, Some(Within(300.0))),
        row("spine-verbs-256-3-resting",      SPINES,   Scale(Loss(256, 3, Resting)),      NET_IB_ROCE, DEFAULTS, Some(Within(300.0))),
        row("spine-verbs-256-3-opening",      SPINES,   Scale(Loss(256, 3, Opening)),      NET_IB_ROCE, DEFAULTS, Some(Within(300.0))),
        row("spine-tcp-32-1",                 ROUTED,   Scale(Loss(32, 1, Streaming)),     SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-32-2",                 ROUTED,   Scale(Loss(32, 2, Streaming)),     SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-32-3",                 ROUTED,   Scale(Loss(32, 3, Streaming)),     SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-32-3-resting",         ROUTED,   Scale(Loss(32, 3, Resting)),       SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-32-3-opening",         ROUTED,   Scale(Loss(32, 3, Opening)),       SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-256-1",                ROUTED,   Scale(Loss(256, 1, Streaming)),    SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-256-2",                ROUTED,   Scale(Loss(256, 2, Streaming)),    SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-256-3",                ROUTED,   Scale(Loss(256, 3, Streaming)),    SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-256-3-resting",        ROUTED,   Scale(Loss(256, 3, Resting)),      SOCKET,      DEFAULTS, Some(Within(1000.0))),
        row("spine-tcp-256-3-opening",        ROUTED,   Scale(Loss(256, 3, Opening)),      SOCKET,      DEFAULTS, Some(Within(1000.0))),
    ]
};

const fn share(operation: Operation, mebibytes: usize, channels: usize) -> Measure {
    Measure::Job(jobs::Trial::Share(operation.of(mebibytes * MIB), channels))
}

const fn speed(operation: Operation, bytes: usize) -> Measure {
    Measure::Job(jobs::Trial::Speed(operation.of(bytes)))
}

const fn after_load(operation: Operation, mebibytes: usize) -> Measure {
    Measure::Job(jobs::Trial::ShareAfterLoad(
        operation.of(mebibytes * MIB),
        2,
    ))
}

const fn nic(loss: NicLoss, cards: usize) -> Measure {
    Measure::Job(jobs::Trial::Nic(loss, cards))
}

const fn congested(weather: Weather, channels: usize) -> Measure {
    Measure::Job(jobs::Trial::Congested(weather, channels))
}

const fn drawn(lane_for_each: bool) -> Measure {
    Measure::Job(jobs::Trial::DrawnShare { lane_for_each })
}

const fn large(size: usize, in_flight: usize) -> Traffic {
    Traffic {
        size,
        in_flight,
        paced: true,
        ..SMALL
    }
}

const fn per_message(traffic: Traffic) -> Measure {
    Measure::Instructions(Figure::Plugin, Workload::Exchange(traffic))
}

const fn unsuccessful(end: End) -> Measure {
    Measure::Instructions(Figure::Unsuccessful(end), Workload::Exchange(SMALL))
}

const fn row(
    name: &'static str,
    ground: Ground,
    measure: Measure,
    peer: Peer,
    settings: Settings,
    target: Option<Target>,
) -> Row {
    Row {
        name,
        ground,
        measure,
        peer,
        settings,
        target,
    }
}
