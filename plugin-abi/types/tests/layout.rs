//! The offsets that NCCL's headers give on x86-64.

use std::mem::offset_of;

use braid_abi::{v6, v7, v8, v9, v10, v11, v12};

macro_rules! check {
    ($type:ty, $size:literal: $($field:ident $offset:literal)*) => {
        assert_eq!(size_of::<$type>(), $size, stringify!($type));
        $(assert_eq!(offset_of!($type, $field), $offset, stringify!($type, $field));)*
    };
}

#[test]
fn properties_lie_where_each_host_reads_them() {
    check!(v6::Properties, 48: name 0 pci_path 8 guid 16 ptr_support 24
        speed 28 port 32 latency 36 max_comms 40 max_recvs 44);
    check!(v7::Properties, 56: name 0 pci_path 8 guid 16 ptr_support 24
        speed 28 port 32 latency 36 max_comms 40 max_recvs 44
        net_device_type 48 net_device_version 52);
    check!(v8::Properties, 64: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28
        speed 32 port 36 latency 40 max_comms 44 max_recvs 48
        net_device_type 52 net_device_version 56);
    macro_rules! from_v9 {
        ($type:ty, $size:literal: $($rest:tt)*) => {
            check!($type, $size: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28
                force_flush 32 speed 36 port 40 latency 44 max_comms 48 max_recvs 52
                net_device_type 56 net_device_version 60 members 64 $($rest)*);
        };
    }
    from_v9!(v9::Properties, 104: max_p2p_bytes 88 max_coll_bytes 96);
    from_v9!(v10::Properties, 104: max_p2p_bytes 88 max_coll_bytes 96);
    from_v9!(v11::Properties, 112: max_p2p_bytes 88 max_coll_bytes 96 max_multi_request_size 104);
    from_v9!(v12::Properties, 128: max_p2p_bytes 104 max_coll_bytes 112 max_multi_request_size 120
        rail_id 124 plane_id 126);
}

#[test]
fn slots_lie_where_each_host_calls_them() {
    macro_rules! from_v6 {
        ($type:ty, $size:literal: $($rest:tt)*) => {
            check!($type, $size: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40
                accept 48 reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96
                test 104 close_send 112 close_recv 120 close_listen 128 $($rest)*);
        };
    }
    from_v6!(v6::Table, 136:);
    from_v6!(v7::Table, 152: get_device_mr 136 irecv_consumed 144);
    from_v6!(v8::Table, 152: get_device_mr 136 irecv_consumed 144);
    from_v6!(v9::Table, 160: get_device_mr 136 irecv_consumed 144 make_v_device 152);
    from_v6!(v10::Table, 160: get_device_mr 136 irecv_consumed 144 make_v_device 152);
    from_v6!(v11::Table, 176: irecv_consumed 144 make_v_device 152 finalize 160 set_net_attr 168);
    from_v6!(v12::Table, 176: irecv_consumed 144 make_v_device 152 finalize 160 set_net_attr 168);
}
