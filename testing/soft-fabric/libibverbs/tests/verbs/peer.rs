//! The second process of a test.

use std::ptr::null_mut;

use braid_verbs::sys::*;

use crate::device::*;
use crate::end::*;

pub const SIZE: usize = 256 << 10;

pub const RECEIVES: u32 = 20_000;

/// The other process. It connects to the queue pair in `role`, posts receives, and, if `role`
/// also names memory, writes to it without a pause. It ends with its stdin.
pub fn peer(role: &str) {
    let words: Vec<u64> = role.split(' ').map(|word| word.parse().unwrap()).collect();
    let device = Device::open(0);
    let end = device.end_with(
        device.cq(2 * RECEIVES as i32),
        null_mut(),
        ibv_qp_cap {
            max_recv_wr: RECEIVES,
            ..CAP
        },
    );
    end.bring_up(attributes(words[0] as u32, device.address()));
    let memory = device.pattern(SIZE);
    (0..RECEIVES).for_each(|_| end.receive(0, &[memory.all]));
    println!(
        "\nready {} {} {}",
        end.number(),
        memory.all.addr,
        memory.rkey
    );
    let mut go = String::new();
    std::io::stdin().read_line(&mut go).unwrap();
    std::thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(0);
    });
    if let [_, opcode, remote_addr, rkey] = words[..] {
        let write = ibv_send_wr {
            remote_addr,
            rkey: rkey as u32,
            ..request(opcode as u32)
        };
        let is_the_write = |done: &ibv_wc| done.status != 0 || done.opcode == IBV_WC_RDMA_WRITE;
        loop {
            end.post(write, &[memory.all]);
            if until(|| std::iter::from_fn(|| end.poll()).find(is_the_write)).status != 0 {
                break;
            }
        }
    }
    loop {
        std::thread::park();
    }
}
