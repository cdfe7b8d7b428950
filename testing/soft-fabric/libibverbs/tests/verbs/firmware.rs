//! Control calls that take time, block or fail.

use std::thread::{JoinHandle, spawn};
use std::time::{Duration, Instant};

use crate::rig::*;

fn two_devices(config: Config) -> Config {
    Config {
        devices: 2,
        ..config
    }
}

fn commands_in(work: impl FnOnce()) -> u64 {
    let before = thread_firmware_commands().unwrap();
    work();
    thread_firmware_commands().unwrap() - before
}

fn destroy_elsewhere(end: End) -> JoinHandle<i32> {
    let qp = end.qp as usize;
    spawn(move || ibv_destroy_qp(qp as *mut ibv_qp))
}

fn write_lands(from: End) -> bool {
    let (source, target) = (from.device.pattern(8), from.device.zeroes(8));
    from.run(target.aim(IBV_WR_RDMA_WRITE), &[source.all]) == 0 && target.bytes() == source.bytes()
}

#[test]
fn a_thread_is_charged_its_own_commands() {
    on_fabric(Config::default(), 0, |fabric| {
        assert_eq!(thread_firmware_commands(), None);
        let device = Device::open(0);
        let (a, b) = device.pair();
        // Each end has a CQ, a QP and three moves.
        assert_eq!(thread_firmware_commands(), Some(10));
        assert_eq!(commands_in(|| assert!(write_lands(a))), 0);
        assert_eq!(commands_in(|| assert_eq!(ibv_destroy_qp(a.qp), 0)), 2);
        assert_eq!(commands_in(|| assert_eq!(ibv_destroy_cq(a.cq), 0)), 1);
        let elsewhere = || assert_eq!(destroy_elsewhere(b).join().unwrap(), 0);
        assert_eq!(commands_in(elsewhere), 0);
        assert_eq!(fabric.firmware_commands(0), 15);
    });
}

#[test]
fn commands_take_their_time_and_the_ninth_queues() {
    const TIME: Duration = Duration::from_millis(40);
    let config = Config {
        firmware_time: TIME,
        ..Config::default()
    };
    on_fabric(config, 0, |fabric| {
        let device = Device::open(0);
        let start = Instant::now();
        device.end();
        assert!(start.elapsed() >= 2 * TIME);

        fabric.set_firmware_time(2 * TIME);
        let start = Instant::now();
        let threads = [(); 9].map(|()| spawn(|| assert!(!Device::open(0).cq(1).is_null())));
        for thread in threads {
            thread.join().unwrap();
        }
        assert!(start.elapsed() >= 4 * TIME);
    });
}

#[test]
fn each_device_has_eight_slots_that_all_processes_share() {
    let fabric = Fabric::create(&two_devices(Config::default())).unwrap();
    let views = [(); 2].map(|()| shared::Mapping::open(fabric.file()).unwrap());
    let book = |view: usize, device: usize| views[view].devices()[device].firmware.book(100, 10);
    let ends: Vec<_> = (0..9).map(|command| book(command % 2, 0)).collect();
    assert_eq!(ends, [110, 110, 110, 110, 110, 110, 110, 110, 120]);
    assert_eq!(book(0, 1), 110);
}

#[test]
fn a_queue_pair_works_until_the_first_command_of_its_destruction_ends() {
    on_fabric(Config::default(), 0, |fabric| {
        let (a, b) = Device::open(0).pair_with(impatient);
        b.receive(7, &[]);
        let issued = fabric.firmware_commands(0);
        fabric.set_firmware_stalled(0, true);
        let destruction = destroy_elsewhere(b);
        until(|| (fabric.firmware_commands(0) > issued).then_some(()));

        assert!(write_lands(a));
        assert_eq!(a.run(request(IBV_WR_SEND), &[]), 0);
        assert_eq!(b.wait().wr_id, 7);
        assert!(!destruction.is_finished());

        fabric.set_firmware_stalled(0, false);
        assert_eq!(destruction.join().unwrap(), 0);
        assert!(!write_lands(a));
    });
}

fn an_unresolvable_neighbour_times_out(config: Config) {
    const TIMEOUT: Duration = Duration::from_millis(30);
    on_fabric(two_devices(config), 0, |fabric| {
        let (near, far) = (Device::open(0), Device::open(1));
        let (a, b) = (near.end(), far.end());
        let to_b = attributes(b.number(), far.address());
        fabric.set_unresolvable(1, Some(TIMEOUT));
        assert_eq!(a.modify(IBV_QPS_INIT, to_b, TO_INIT), 0);
        let start = Instant::now();
        let fails = || assert_eq!(a.modify(IBV_QPS_RTR, to_b, TO_RTR), libc::ETIMEDOUT);
        assert_eq!(commands_in(fails), 1);
        assert!(start.elapsed() >= TIMEOUT);
        assert_eq!(a.query().qp_state, IBV_QPS_INIT);

        b.connect_with(a, |_| {});
        let looped = far.end();
        looped.connect_with(looped, |_| {});
        fabric.set_unresolvable(1, None);
        assert_eq!(a.modify(IBV_QPS_RTR, to_b, TO_RTR), 0);
    });
}

#[test]
fn an_unresolvable_gid_times_out() {
    an_unresolvable_neighbour_times_out(roce("unlimited"));
}

#[test]
fn an_unresolvable_lid_times_out() {
    an_unresolvable_neighbour_times_out(Config::default());
}

#[test]
fn a_queue_pair_that_cannot_be_destroyed_goes_on_working() {
    on_fabric(two_devices(Config::default()), 0, |fabric| {
        let (a, b) = Device::open(0).pair();
        fabric.set_destroy_qp_error(0, Some(libc::EIO));
        assert_eq!(ibv_destroy_qp(b.qp), libc::EIO);
        assert!(write_lands(a) && write_lands(b));
        assert_eq!(ibv_destroy_qp(Device::open(1).end().qp), 0);
        assert_eq!(ibv_dereg_mr(a.device.zeroes(8).mr), 0);
        fabric.set_destroy_qp_error(0, None);
        assert_eq!(ibv_destroy_qp(b.qp), 0);
    });
}

#[test]
fn memory_that_cannot_be_deregistered_is_still_written() {
    on_fabric(two_devices(Config::default()), 0, |fabric| {
        let device = Device::open(0);
        let (a, _b) = device.pair();
        let (source, target) = (device.pattern(8), device.zeroes(8));
        fabric.set_dereg_mr_error(0, Some(libc::EBUSY));
        assert_eq!(ibv_dereg_mr(target.mr), libc::EBUSY);
        assert_eq!(a.run(target.aim(IBV_WR_RDMA_WRITE), &[source.all]), 0);
        assert_eq!(target.bytes(), source.bytes());
        assert_eq!(ibv_dereg_mr(Device::open(1).zeroes(8).mr), 0);
        assert_eq!(ibv_destroy_qp(a.qp), 0);
        fabric.set_dereg_mr_error(0, None);
        assert_eq!(ibv_dereg_mr(target.mr), 0);
    });
}
