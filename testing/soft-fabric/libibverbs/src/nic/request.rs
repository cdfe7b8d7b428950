//! A send request, as the NIC keeps it.

use braid_verbs::sys::*;

pub const MAX_SGE: usize = 4;

pub const MAX_MESSAGE: u32 = 1 << 30;

pub enum Payload {
    Inline(Vec<u8>),
    /// Checked and read only as each burst lands, the latest that a NIC could.
    Registered([ibv_sge; MAX_SGE]),
}

pub struct Request {
    pub wr_id: u64,
    pub opcode: u32,
    pub signalled: bool,
    pub solicited: bool,
    pub immediate: u32,
    pub payload: Payload,
    pub sge_count: u32,
    pub length: u64,
    pub remote_address: u64,
    pub rkey: u32,
    pub compare_add: u64,
    pub swap: u64,
}

impl Request {
    /// Whether data comes back: a read or an atomic.
    pub fn fetches(&self) -> bool {
        self.opcode >= IBV_WR_RDMA_READ
    }

    pub fn is_send(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
    }

    pub fn completion_opcode(&self) -> u32 {
        match self.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => IBV_WC_SEND,
            IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
            IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
            IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
            _ => IBV_WC_RDMA_WRITE,
        }
    }
}
