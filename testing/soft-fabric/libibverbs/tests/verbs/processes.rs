//! A second process, which is also stopped and killed.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::ptr::null_mut;

use crate::peer::{RECEIVES, SIZE};
use crate::rig::*;

struct Peer {
    child: Child,
    memory: Memory,
}

impl Peer {
    fn start(end: End, flood: Option<ibv_send_wr>) -> Self {
        let target =
            flood.map(|write| format!(" {} {} {}", write.opcode, write.remote_addr, write.rkey));
        let role = format!("{}{}", end.number(), target.unwrap_or_default());
        let mut child = this_test(&role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let line = lines.find(|line| line.starts_with("ready")).unwrap();
        let words: Vec<u64> = line
            .split(' ')
            .skip(1)
            .map(|word| word.parse().unwrap())
            .collect();
        let mut attributes = attributes(words[0] as u32, end.device.address());
        impatient(&mut attributes);
        end.bring_up(attributes);
        writeln!(child.stdin.as_mut().unwrap()).unwrap();
        let all = ibv_sge {
            addr: words[1],
            ..Default::default()
        };
        Self {
            child,
            memory: Memory {
                mr: null_mut(),
                all,
                rkey: words[2] as u32,
            },
        }
    }

    fn signal(&self, signal: i32) {
        let pid = self.child.id() as i32;
        // SAFETY: the process is our child, and has not been waited for.
        unsafe {
            assert_eq!(libc::kill(pid, signal), 0);
            if signal == libc::SIGSTOP {
                assert_eq!(libc::waitpid(pid, &mut 0, libc::WUNTRACED), pid);
            }
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn wait_for_a_write(target: Memory) {
    target.fill(0);
    until(|| (!target.holds_only(0)).then_some(()));
}

#[test]
fn a_stopped_peer_still_answers() {
    on_fabric(Config::default(), 0, |_| {
        let device = Device::open(0);
        let (end, flooded) = (device.end(), device.zeroes(SIZE));
        let peer = Peer::start(end, Some(flooded.aim(IBV_WR_RDMA_WRITE)));
        let (source, copy) = (device.zeroes(1000), device.zeroes(1000));
        for round in 1..=40 {
            wait_for_a_write(flooded);
            peer.signal(libc::SIGSTOP);
            source.fill(round);
            let opcode = [IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM][usize::from(round % 2)];
            assert_eq!(end.run(peer.memory.aim(opcode), &[source.all]), 0);
            assert_eq!(end.run(peer.memory.aim(IBV_WR_RDMA_READ), &[copy.all]), 0);
            assert!(copy.holds_only(round));
            peer.signal(libc::SIGCONT);
        }
    });
}

#[test]
fn a_peer_that_never_polls_takes_all_the_receives_it_posted() {
    on_fabric(Config::default(), 0, |_| {
        let end = Device::open(0).end();
        let _peer = Peer::start(end, None);
        assert!((0..RECEIVES).all(|_| end.run(request(IBV_WR_SEND), &[]) == 0));
    });
}

#[test]
fn a_killed_peer_goes_silent_and_leaves_nothing_behind() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        // More than a fabric holds at once.
        for _ in 0..70 {
            let (end, flooded) = (device.end(), device.zeroes(SIZE));
            let peer = Peer::start(end, Some(flooded.aim(IBV_WR_RDMA_WRITE)));
            wait_for_a_write(flooded);
            drop(peer);
            assert_eq!(
                end.run(request(IBV_WR_RDMA_WRITE), &[]),
                IBV_WC_RETRY_EXC_ERR
            );
            assert_eq!(
                (
                    ibv_dereg_mr(flooded.mr),
                    ibv_destroy_qp(end.qp),
                    ibv_destroy_cq(end.cq)
                ),
                (0, 0, 0)
            );
        }
        let left = fabric.counters();
        assert_eq!(
            (
                left.live_qps,
                left.live_cqs,
                left.live_mrs,
                left.paths[0].live_pairs
            ),
            (0, 0, 0, 0)
        );
    });
}

#[test]
fn nothing_lands_after_a_drain_a_destruction_or_a_deregistration() {
    on_fabric(
        Config {
            flush_delay: std::time::Duration::ZERO,
            ..Config::default()
        },
        0,
        |_| {
            let device = Device::open(0);
            for round in 0..18 {
                let (end, flooded) = (device.end(), device.zeroes(SIZE));
                let peer = Peer::start(end, Some(flooded.aim(IBV_WR_RDMA_WRITE)));
                wait_for_a_write(flooded);
                match round % 3 {
                    0 => {
                        end.enter(IBV_QPS_ERR);
                        assert_eq!(
                            end.run(request(IBV_WR_RDMA_WRITE), &[]),
                            IBV_WC_WR_FLUSH_ERR
                        );
                    }
                    1 => assert_eq!(ibv_destroy_qp(end.qp), 0),
                    _ => assert_eq!(ibv_dereg_mr(flooded.mr), 0),
                }
                // The end of the buffer is what a copy in progress would reach last.
                let tail = Memory {
                    all: flooded.part(SIZE as u64 - 64, 64),
                    ..flooded
                };
                tail.fill(0);
                pause();
                assert!(tail.holds_only(0), "round {round}");
                drop(peer);
            }
        },
    );
}

#[test]
fn another_process_wakes_a_sleeping_receiver() {
    on_fabric(Config::default(), 0, |_| {
        let device = Device::open(0);
        let channel = ibv_create_comp_channel(device.context);
        let end = device.end_with(
            ibv_create_cq(device.context, 4, 0, channel, 0),
            device.srq(1),
            CAP,
        );
        let target = device.zeroes(SIZE);
        let _peer = Peer::start(end, Some(target.aim(IBV_WR_RDMA_WRITE_WITH_IMM)));
        for wr_id in 0..20 {
            end.arm(false);
            end.receive(wr_id, &[]);
            assert!(is_readable(read(channel).fd, PATIENCE));
            assert_eq!(ibv_get_cq_event(channel, &mut null_mut(), &mut 0), 0);
            assert_eq!(end.poll().unwrap().wr_id, wr_id);
        }
        assert!(target.bytes() == device.pattern(SIZE).bytes());
    });
}
