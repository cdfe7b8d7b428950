//! Clients and peers that are not what a listener or a sender expects.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use braid_host::{Code, Handle};
use braid_tests_mpi::nccl::Communicator;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

/// Where a handle has these. Its layout never changes.
const PORT: std::ops::Range<usize> = 26..28;
const TOKEN: std::ops::Range<usize> = 32..48;

/// A client of this test's own listener, on loopback.
pub fn client(handle: &Handle, says: &[u8]) -> TcpStream {
    let port = u16::from_le_bytes(handle.0[PORT].try_into().unwrap());
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.write_all(says).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_closed(mut stream: &TcpStream) -> bool {
    match stream.read(&mut [0; 512]) {
        Ok(count) => count == 0,
        Err(cause) => cause.kind() != ErrorKind::WouldBlock,
    }
}

pub fn redirected(mut handle: Handle, port: u16) -> Handle {
    handle.0[PORT].copy_from_slice(&port.to_le_bytes());
    handle
}

/// A loopback port that refuses connections, and is nobody else's while the socket lives.
pub fn closed_port() -> (TcpStream, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (
        listener.accept().unwrap().0,
        listener.local_addr().unwrap().port(),
    )
}

pub fn on_loopback() -> Env {
    Env::default()
        .set("NCCL_SOCKET_IFNAME", "lo")
        .set("NCCL_SOCKET_FAMILY", "AF_INET")
}

#[rstest]
fn strangers_at_the_listener_delay_nobody_and_are_bounded(
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(1, ground, on_loopback(), |rank| {
        let plugin = rank.plugin();
        let (listener, mut handle) = plugin.listen(0).unwrap();
        drop(client(&handle, b""));
        let _silent = client(&handle, b"");
        let http = client(&handle, b"GET / HTTP/1.1\r\n\r\n");
        let slow: Vec<_> = (0..100).map(|_| client(&handle, b"bra")).collect();
        let open = || slow.iter().filter(|stream| !is_closed(stream)).count();
        until("most strangers to be dropped", || {
            is_closed(&http) && open() <= 32
        });
        assert!(open() > 0, "they went only when their time was up");

        let (mut sender, mut receiver) = (None, None);
        until("the real peer", || {
            sender = sender
                .take()
                .or_else(|| plugin.connect(0, &mut handle).unwrap());
            receiver = receiver.take().or_else(|| listener.accept().unwrap());
            sender.is_some() && receiver.is_some()
        });
        assert!(open() > 0, "the real peer waited for the strangers");
        if ground.is_tcp() {
            until("the rest to be dropped", || open() == 0);
        }
    });
}

#[test]
#[ignore = "it waits out the deadline of a minute"]
fn a_dial_that_is_never_answered_has_a_deadline() {
    on_ranks(1, Tcp, on_loopback(), |rank| {
        // The kernel ignores new clients while a listener's queue is full.
        let deaf = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::listen(deaf.as_raw_fd(), 0) }, 0);
        let address = deaf.local_addr().unwrap();
        let _first = TcpStream::connect(address).unwrap();
        let handle = redirected(rank.plugin().listen(0).unwrap().1, address.port());
        let failure = rank.plugin().connect_within(0, handle, PATIENCE * 3 / 2);
        assert_eq!(failure.err().unwrap().code(), Some(Code::Remote));
        rank.expect_warning(&[&address.to_string(), "timed out"]);
    });
}

/// As behind a proxy, or at a port that another program has taken over.
#[rstest]
#[case::nothing(b"", "be heard")]
#[case::another_protocol(b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak braid")]
fn a_port_that_accepts_but_is_not_braids_fails_the_attempt(
    #[case] answer: &'static [u8],
    #[case] words: &str,
) {
    on_ranks(1, Tcp, on_loopback(), |rank| {
        let other = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = other.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for mut stream in other.incoming().flatten() {
                let _ = (stream.read(&mut [0; 4096]), stream.write_all(answer));
            }
        });
        let handle = redirected(rank.plugin().listen(0).unwrap().1, port);
        let failure = rank.plugin().connect_within(0, handle, PATIENCE);
        assert_eq!(failure.err().unwrap().code(), Some(Code::Remote));
        rank.expect_warning(&["cannot connect to the peer at", words]);
    });
}

#[test]
fn a_machine_with_only_ipv6_needs_no_setting() {
    let furnish = "ip link add veth0 type veth peer name eth0; ip link set veth0 up; \
        ip link set eth0 up; ip address add fe80::1/64 dev veth0 nodad; \
        ip address add 2001:db8::1/64 dev eth0 nodad; \
        for _ in $(seq 200); do ip -brief link | grep -q DOWN || break; sleep 0.05; done";
    let env = Env::default()
        .namespace(furnish)
        .set("NCCL_SOCKET_IFNAME", "");
    on_ranks(2, Tcp, env, |rank| {
        assert_eq!(rank.plugin().properties(0).unwrap().name, "eth0");
        exercise(&rank.link());
    });
}

#[rstest]
fn a_peer_without_rdma_is_named(#[values(RECEIVER, SENDER)] without: usize) {
    let env = Env::default().set("NCCL_BRAID_TRANSPORT", "auto");
    on_ranks(2, SoftInfiniBand, env, |rank| {
        rank.set("NCCL_IB_DISABLE", u8::from(rank.index == without));
        expect_refusal(rank, 0, &["lo, uses TCP", "soft0, uses InfiniBand"]);
    });
}

#[rstest]
fn a_question_without_the_token_is_turned_away(#[values(0, 1)] purpose: u8) {
    on_ranks(1, Tcp, on_loopback(), |rank| {
        let (sender, receiver) = rank.plugin().pair(0, PATIENCE).unwrap();
        let (_listener, handle) = rank.plugin().listen(0).unwrap();
        let greeting = [&handle.0[..10], &[purpose, 0, 0, 0, 0, 0], &[7; 16]].concat();
        let question = br#"{"Ask":{"id":7,"time_left":2000000000}}"#;
        let envelope = [8 + question.len() as u8, 0, 13, 0, 1, 0, 0, 0, 0, 0, 0, 0];
        let mut asker = client(&handle, &[&greeting[..], &envelope, question].concat());
        asker.set_nonblocking(false).unwrap();
        asker.set_read_timeout(Some(PATIENCE / 2)).unwrap();
        let mut answer = Vec::new();
        // Unread bytes make its hanging up a reset.
        let outcome = asker.read_to_end(&mut answer).map_err(|it| it.kind());
        assert_ne!(outcome, Err(ErrorKind::WouldBlock), "it never hung up");
        const UNKNOWN_TOKEN: [u8; 4] = [0, 0, 4, 0];
        assert!(UNKNOWN_TOKEN.starts_with(&answer), "{answer:?}");
        assert!(!threads().contains(&"braid why".into()));
        drop((sender, receiver));
    });
}

#[test]
fn a_sender_of_an_unknown_wire_version_is_told_both() {
    on_ranks(1, Tcp, on_loopback(), |rank| {
        let (listener, handle) = rank.plugin().listen(0).unwrap();
        let greeting = [
            &handle.0[..8],
            &999u16.to_le_bytes(),
            &[0; 6],
            &handle.0[TOKEN],
        ]
        .concat();
        let mut sender = client(&handle, &greeting);
        assert!(until_some("accept", || listener.accept().transpose()).is_err());
        rank.expect_warning(&["wire version 999", "version 4"]);
        sender.set_nonblocking(false).unwrap();
        let mut answer = Vec::new();
        sender.read_to_end(&mut answer).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains("wire version 999"));
    });
}

#[rstest]
#[case::net_ib(Communicator::of_net_ib)]
#[cfg_attr(target_arch = "x86_64", case::socket(Communicator::of_socket))]
fn a_peer_on_nccls_own_transport_fails_the_sender_promptly(
    #[case] transport: fn() -> Communicator,
) {
    on_ranks(1, SoftInfiniBand, on_loopback(), |rank| {
        let (braid, theirs) = (rank.plugin(), transport().plugin);
        let (_listener, mut handle) = theirs.listen(0).unwrap();
        assert!(braid.connect(0, &mut handle).is_err());
        rank.expect_warning(&["not braid's", "NCCL_NET_PLUGIN"]);

        // NCCL finds no address family in a handle of ours, so it dials nothing.
        for _ in 0..20 {
            let (_listener, mut handle) = braid.listen(0).unwrap();
            assert!(theirs.connect(0, &mut handle).is_err());
        }
    });
}
