//! Devices and memory for the tests. Objects live until their process ends.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use braid_soft_fabric::*;
use braid_verbs::sys::*;

use crate::library::*;

pub const PATIENCE: Duration = Duration::from_secs(30);
pub const ALL_RIGHTS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;
pub const TO_INIT: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
pub const TO_RTR: u32 = IBV_QP_STATE
    | IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
pub const TO_RTS: u32 = IBV_QP_STATE
    | IBV_QP_TIMEOUT
    | IBV_QP_RETRY_CNT
    | IBV_QP_RNR_RETRY
    | IBV_QP_SQ_PSN
    | IBV_QP_MAX_QP_RD_ATOMIC;
pub const CAP: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 16,
    max_recv_wr: 16,
    max_send_sge: 2,
    max_recv_sge: 2,
    max_inline_data: 64,
};

pub fn paths(rates: &str) -> Config {
    rates.parse().unwrap()
}

pub fn roce(rates: &str) -> Config {
    Config {
        link_layer: LinkLayer::Roce,
        ..paths(rates)
    }
}

pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_micros(50));
    }
}

pub fn pause() {
    std::thread::sleep(Duration::from_millis(10));
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// A copy of a live object.
pub fn read<T>(object: *const T) -> T {
    assert!(!object.is_null(), "errno {}", errno());
    // SAFETY: tests pass only live objects.
    unsafe { object.read() }
}

pub fn is_readable(fd: i32, wait: Duration) -> bool {
    // SAFETY: one live entry.
    unsafe {
        libc::poll(
            &mut libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            },
            1,
            wait.as_millis() as i32,
        ) == 1
    }
}

pub fn set_nonblocking(fd: i32) {
    // SAFETY: takes only integers.
    let result = unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) };
    assert_eq!(result, 0);
}

#[derive(Clone, Copy)]
pub struct Device {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
}

impl Device {
    pub fn open(index: usize) -> Self {
        let mut count = 0;
        let list = ibv_get_device_list(&mut count);
        assert!(index < count as usize);
        let context = ibv_open_device(read(list.wrapping_add(index)));
        Self {
            context,
            pd: ibv_alloc_pd(context),
        }
    }

    pub fn port(self) -> ibv_port_attr {
        let mut port = ibv_port_attr::default();
        assert_eq!(ibv_query_port(self.context, 1, &mut port), 0);
        port
    }

    /// How a peer reaches this device: by LID, or by its RoCE v2 IPv4 GID.
    pub fn address(self) -> ibv_ah_attr {
        let mut address = ibv_ah_attr {
            dlid: self.port().lid,
            port_num: 1,
            ..Default::default()
        };
        if self.port().link_layer == IBV_LINK_LAYER_ETHERNET {
            (address.is_global, address.grh.sgid_index) = (1, 3);
            assert_eq!(ibv_query_gid(self.context, 1, 3, &mut address.grh.dgid), 0);
        }
        address
    }

    pub fn memory(self, bytes: &[u8], access: u32) -> Memory {
        let start = Box::into_raw(Box::<[u8]>::from(bytes)).cast::<u8>();
        Memory::new(ibv_reg_mr_iova2(
            self.pd,
            start.cast(),
            bytes.len(),
            start as u64,
            access,
        ))
    }

    pub fn zeroes(self, length: usize) -> Memory {
        self.memory(&vec![0; length], ALL_RIGHTS)
    }

    /// Holds no zero, and does not repeat at any power of two.
    pub fn pattern(self, length: usize) -> Memory {
        let bytes: Vec<_> = (0..length).map(|index| (index % 251 + 1) as u8).collect();
        self.memory(&bytes, ALL_RIGHTS)
    }

    pub fn cq(self, entries: i32) -> *mut ibv_cq {
        ibv_create_cq(self.context, entries, 0, null_mut(), 0)
    }

    pub fn srq(self, max_wr: u32) -> *mut ibv_srq {
        let attr = ibv_srq_attr {
            max_wr,
            max_sge: 1,
            srq_limit: 0,
        };
        ibv_create_srq(
            self.pd,
            &mut ibv_srq_init_attr {
                attr,
                ..Default::default()
            },
        )
    }

    /// The next event, not yet acknowledged.
    pub fn take_event(self) -> ibv_async_event {
        assert!(
            is_readable(read(self.context).async_fd, PATIENCE),
            "no event came"
        );
        let mut event = ibv_async_event::default();
        assert_eq!(ibv_get_async_event(self.context, &mut event), 0);
        event
    }

    pub fn event(self) -> u32 {
        let event = self.take_event();
        ibv_ack_async_event(&event);
        event.event_type
    }
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub mr: *mut ibv_mr,
    pub all: ibv_sge,
    pub rkey: u32,
}

impl Memory {
    pub fn new(mr: *mut ibv_mr) -> Self {
        let ibv_mr {
            addr,
            length,
            lkey,
            rkey,
            ..
        } = read(mr);
        Self {
            mr,
            all: ibv_sge {
                addr: addr as u64,
                length: length as u32,
                lkey,
            },
            rkey,
        }
    }

    pub fn part(self, offset: u64, length: u32) -> ibv_sge {
        ibv_sge {
            addr: self.all.addr + offset,
            length,
            ..self.all
        }
    }

    pub fn bytes(self) -> Vec<u8> {
        // SAFETY: the allocation is never freed.
        unsafe {
            std::slice::from_raw_parts(self.all.addr as *const u8, self.all.length as usize)
                .to_vec()
        }
    }

    pub fn fill(self, byte: u8) {
        // SAFETY: as above.
        unsafe { (self.all.addr as *mut u8).write_bytes(byte, self.all.length as usize) };
    }

    pub fn holds_only(self, byte: u8) -> bool {
        self.bytes().iter().all(|&found| found == byte)
    }

    /// A signalled request that aims at the start of this memory.
    pub fn aim(self, opcode: u32) -> ibv_send_wr {
        ibv_send_wr {
            remote_addr: self.all.addr,
            rkey: self.rkey,
            ..request(opcode)
        }
    }
}

pub fn request(opcode: u32) -> ibv_send_wr {
    ibv_send_wr {
        opcode,
        send_flags: IBV_SEND_SIGNALED,
        ..Default::default()
    }
}
