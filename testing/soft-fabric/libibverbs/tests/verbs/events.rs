//! Completion channels and asynchronous events.

use std::ptr::null_mut;
use std::time::Duration;

use crate::rig::*;

#[test]
fn an_armed_queue_raises_one_event() {
    on_fabric(Config::default(), 1, |_| {
        let device = Device::open(0);
        let channel = ibv_create_comp_channel(device.context);
        let fd = read(channel).fd;
        set_nonblocking(fd);
        let (a, b) = (
            device.end(),
            device.end_with(
                ibv_create_cq(device.context, 16, 42, channel, 0),
                null_mut(),
                CAP,
            ),
        );
        a.join(b);
        let raises = |flags| {
            b.receive(0, &[]);
            a.post(
                ibv_send_wr {
                    send_flags: flags,
                    ..request(IBV_WR_SEND)
                },
                &[],
            );
            let (was_readable, mut cq, mut tag) = (is_readable(fd, Duration::ZERO), null_mut(), 0);
            match ibv_get_cq_event(channel, &mut cq, &mut tag) {
                0 => assert_eq!((cq, tag, was_readable), (b.cq, 42, true)),
                _ => assert_eq!((errno(), was_readable), (libc::EAGAIN, false)),
            }
            was_readable
        };
        assert!(!raises(0));
        b.arm(false);
        assert!(
            !is_readable(fd, Duration::ZERO),
            "a completion from before the request raised it"
        );
        assert!(raises(0) && !raises(0));
        b.arm(true);
        assert!(!raises(0) && raises(IBV_SEND_SOLICITED));

        assert_eq!(
            (ibv_destroy_qp(b.qp), ibv_destroy_cq(b.cq)),
            (0, libc::EBUSY)
        );
        ibv_ack_cq_events(b.cq, 2);
        assert_eq!(ibv_destroy_cq(b.cq), 0);
    });
}

#[test]
fn the_last_request_event_ends_a_queue_pair_on_a_shared_queue() {
    on_fabric(Config::default(), 1, |_| {
        let device = Device::open(0);
        let (cq, srq) = (device.cq(8), device.srq(4));
        let lanes = [(); 2].map(|()| (device.end(), device.end_with(cq, srq, CAP)));
        lanes.iter().for_each(|&(a, b)| a.join(b));
        let [(_, fenced), (a, b)] = lanes;
        b.receive(7, &[]);
        fenced.enter(IBV_QPS_ERR);
        let event = device.take_event();
        // SAFETY: the event is about a queue pair.
        let qp = unsafe { event.element.qp };
        assert_eq!(
            (event.event_type, qp),
            (IBV_EVENT_QP_LAST_WQE_REACHED, fenced.qp)
        );
        assert_eq!(ibv_destroy_qp(fenced.qp), libc::EBUSY);
        ibv_ack_async_event(&event);
        assert_eq!(ibv_destroy_qp(fenced.qp), 0);
        // The shared receive was not flushed.
        assert_eq!((a.run(request(IBV_WR_SEND), &[]), b.wait().wr_id), (0, 7));

        // An event that was never taken goes with its queue pair.
        let fd = read(device.context).async_fd;
        b.enter(IBV_QPS_ERR);
        assert!(is_readable(fd, PATIENCE));
        assert_eq!(
            (ibv_destroy_qp(b.qp), is_readable(fd, Duration::ZERO)),
            (0, false)
        );
        set_nonblocking(fd);
        assert_eq!(
            (
                ibv_get_async_event(device.context, &mut Default::default()),
                errno()
            ),
            (-1, libc::EAGAIN)
        );
    });
}

#[test]
fn a_blocked_reader_is_woken() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let mut event = ibv_async_event::default();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                pause();
                fabric.set_port_up(0, false);
            });
            assert_eq!(ibv_get_async_event(device.context, &mut event), 0);
        });
        // SAFETY: the event is about a port.
        let port = unsafe { event.element.port_num };
        assert_eq!((event.event_type, port), (IBV_EVENT_PORT_ERR, 1));
    });
}
