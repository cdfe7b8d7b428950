//! The header's enums and flags.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// Every constant, for comparison with the header.
        #[doc(hidden)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    // enum ibv_node_type and enum ibv_transport_type
    IBV_NODE_CA: i32 = 1;
    IBV_NODE_RNIC: i32 = 4;
    IBV_TRANSPORT_IB: i32 = 0;
    IBV_TRANSPORT_IWARP: i32 = 1;

    // enum ibv_gid_type
    IBV_GID_TYPE_IB: u32 = 0;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;

    // enum ibv_atomic_cap
    IBV_ATOMIC_NONE: u32 = 0;
    IBV_ATOMIC_HCA: u32 = 1;
    IBV_ATOMIC_GLOB: u32 = 2;

    // enum ibv_mtu
    IBV_MTU_256: u32 = 1;
    IBV_MTU_512: u32 = 2;
    IBV_MTU_1024: u32 = 3;
    IBV_MTU_2048: u32 = 4;
    IBV_MTU_4096: u32 = 5;

    // enum ibv_port_state
    IBV_PORT_NOP: u32 = 0;
    IBV_PORT_DOWN: u32 = 1;
    IBV_PORT_INIT: u32 = 2;
    IBV_PORT_ARMED: u32 = 3;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_PORT_ACTIVE_DEFER: u32 = 5;

    // ibv_port_attr.link_layer
    IBV_LINK_LAYER_UNSPECIFIED: u8 = 0;
    IBV_LINK_LAYER_INFINIBAND: u8 = 1;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;

    // ibv_port_attr.flags
    IBV_QPF_GRH_REQUIRED: u8 = 1;

    // enum ibv_event_type
    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_QP_FATAL: u32 = 1;
    IBV_EVENT_QP_REQ_ERR: u32 = 2;
    IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    IBV_EVENT_COMM_EST: u32 = 4;
    IBV_EVENT_SQ_DRAINED: u32 = 5;
    IBV_EVENT_PATH_MIG: u32 = 6;
    IBV_EVENT_PATH_MIG_ERR: u32 = 7;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_LID_CHANGE: u32 = 11;
    IBV_EVENT_PKEY_CHANGE: u32 = 12;
    IBV_EVENT_SM_CHANGE: u32 = 13;
    IBV_EVENT_SRQ_ERR: u32 = 14;
    IBV_EVENT_SRQ_LIMIT_REACHED: u32 = 15;
    IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;
    IBV_EVENT_CLIENT_REREGISTER: u32 = 17;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    IBV_EVENT_WQ_FATAL: u32 = 19;

    // enum ibv_wc_status
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_LOC_LEN_ERR: u32 = 1;
    IBV_WC_LOC_QP_OP_ERR: u32 = 2;
    IBV_WC_LOC_EEC_OP_ERR: u32 = 3;
    IBV_WC_LOC_PROT_ERR: u32 = 4;
    IBV_WC_WR_FLUSH_ERR: u32 = 5;
    IBV_WC_MW_BIND_ERR: u32 = 6;
    IBV_WC_BAD_RESP_ERR: u32 = 7;
    IBV_WC_LOC_ACCESS_ERR: u32 = 8;
    IBV_WC_REM_INV_REQ_ERR: u32 = 9;
    IBV_WC_REM_ACCESS_ERR: u32 = 10;
    IBV_WC_REM_OP_ERR: u32 = 11;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
    IBV_WC_RNR_RETRY_EXC_ERR: u32 = 13;
    IBV_WC_LOC_RDD_VIOL_ERR: u32 = 14;
    IBV_WC_REM_INV_RD_REQ_ERR: u32 = 15;
    IBV_WC_REM_ABORT_ERR: u32 = 16;
    IBV_WC_INV_EECN_ERR: u32 = 17;
    IBV_WC_INV_EEC_STATE_ERR: u32 = 18;
    IBV_WC_FATAL_ERR: u32 = 19;
    IBV_WC_RESP_TIMEOUT_ERR: u32 = 20;
    IBV_WC_GENERAL_ERR: u32 = 21;

    // enum ibv_wc_opcode
    IBV_WC_SEND: u32 = 0;
    IBV_WC_RDMA_WRITE: u32 = 1;
    IBV_WC_RDMA_READ: u32 = 2;
    IBV_WC_COMP_SWAP: u32 = 3;
    IBV_WC_FETCH_ADD: u32 = 4;
    IBV_WC_RECV: u32 = 128;
    IBV_WC_RECV_RDMA_WITH_IMM: u32 = 129;

    // enum ibv_wc_flags
    IBV_WC_GRH: u32 = 1 << 0;
    IBV_WC_WITH_IMM: u32 = 1 << 1;

    // enum ibv_access_flags
    IBV_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
    IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    IBV_ACCESS_MW_BIND: u32 = 1 << 4;
    IBV_ACCESS_ZERO_BASED: u32 = 1 << 5;
    IBV_ACCESS_ON_DEMAND: u32 = 1 << 6;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    IBV_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff << 20;

    // enum ibv_srq_attr_mask
    IBV_SRQ_MAX_WR: u32 = 1 << 0;
    IBV_SRQ_LIMIT: u32 = 1 << 1;

    // enum ibv_qp_type
    IBV_QPT_RC: u32 = 2;
    IBV_QPT_UC: u32 = 3;
    IBV_QPT_UD: u32 = 4;

    // enum ibv_qp_attr_mask
    IBV_QP_STATE: u32 = 1 << 0;
    IBV_QP_CUR_STATE: u32 = 1 << 1;
    IBV_QP_EN_SQD_ASYNC_NOTIFY: u32 = 1 << 2;
    IBV_QP_ACCESS_FLAGS: u32 = 1 << 3;
    IBV_QP_PKEY_INDEX: u32 = 1 << 4;
    IBV_QP_PORT: u32 = 1 << 5;
    IBV_QP_QKEY: u32 = 1 << 6;
    IBV_QP_AV: u32 = 1 << 7;
    IBV_QP_PATH_MTU: u32 = 1 << 8;
    IBV_QP_TIMEOUT: u32 = 1 << 9;
    IBV_QP_RETRY_CNT: u32 = 1 << 10;
    IBV_QP_RNR_RETRY: u32 = 1 << 11;
    IBV_QP_RQ_PSN: u32 = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    IBV_QP_ALT_PATH: u32 = 1 << 14;
    IBV_QP_MIN_RNR_TIMER: u32 = 1 << 15;
    IBV_QP_SQ_PSN: u32 = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    IBV_QP_PATH_MIG_STATE: u32 = 1 << 18;
    IBV_QP_CAP: u32 = 1 << 19;
    IBV_QP_DEST_QPN: u32 = 1 << 20;

    // enum ibv_qp_state
    IBV_QPS_RESET: u32 = 0;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_SQD: u32 = 4;
    IBV_QPS_SQE: u32 = 5;
    IBV_QPS_ERR: u32 = 6;

    // enum ibv_wr_opcode
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
    IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;

    // enum ibv_send_flags
    IBV_SEND_FENCE: u32 = 1 << 0;
    IBV_SEND_SIGNALED: u32 = 1 << 1;
    IBV_SEND_SOLICITED: u32 = 1 << 2;
    IBV_SEND_INLINE: u32 = 1 << 3;
}
