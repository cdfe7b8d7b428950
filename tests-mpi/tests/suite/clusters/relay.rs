//! A set-up socket that runs through the test, and so can go silent between any two frames.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use braid_tests_mpi::{Ground::Tcp, KIB, MpiLink, on_ranks, until_some};

use super::peers::{client, on_loopback, redirected};

fn pass_on(mut from: &TcpStream, mut to: &TcpStream) {
    let stop = io::copy(&mut from, &mut to).expect_err("neither end closes");
    assert_eq!(stop.kind(), io::ErrorKind::WouldBlock);
}

/// The sender's last word of set-up is lost, but its messages show that it has connected.
#[test]
fn messages_are_delivered_if_the_socket_goes_silent_as_connect_returns() {
    on_ranks(1, Tcp, on_loopback(), |rank| {
        let plugin = rank.plugin();
        let (listener, handle) = plugin.listen(0).unwrap();
        let relay = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        relay.set_nonblocking(true).unwrap();
        let inner = client(&handle, b"");
        let mut handle = redirected(handle, relay.local_addr().unwrap().port());
        let outer = until_some("the dial", || {
            assert!(plugin.connect(0, &mut handle).unwrap().is_none());
            relay.accept().ok().map(|(stream, _)| stream)
        });
        outer.set_nonblocking(true).unwrap();
        let sender = MpiLink::from(until_some("connect", || {
            pass_on(&outer, &inner);
            assert!(listener.accept().unwrap().is_none());
            pass_on(&inner, &outer);
            plugin.connect(0, &mut handle).unwrap()
        }));
        sender.batch(&sender.register(KIB), 0, 8, 100);
        sender.close();

        let receiver = MpiLink::from(until_some("accept", || listener.accept().unwrap()));
        receiver.batch(&receiver.register(KIB), 0, 8, 100);
    });
}
