//! Fuzzes a meeting's frames and a launcher's variables. No root address is resolved or bound.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use braid_fuzz::Target;
use socket2::SockRef;

use super::root::Root;
use super::wire::{self, Channel, MAX_CONTROL_BODY, kind};
use super::{Launch, MAX_RANKS, launchers};
use crate::error::error;
use crate::harness::assert_one_line;

pub const FRAMES: Target = Target {
    name: "meeting frames",
    seeds: || {
        let answer = wire::encode(kind::ANSWER, &wire::pack(&[b"ab".into(), Vec::new()]));
        let failure = wire::failure(&error!(InvalidUsage, "rank 1 came twice"));
        let talks = [
            [wire::hello(&Launch::alone()), failure],
            [answer.clone(), answer],
        ];
        talks.map(|[one, next]| [&one[..], &next].concat()).into()
    },
    body: |input| {
        let (mut channel, mut frames, mut unread) = (channel_with(input), 0, input);
        loop {
            let frame = match channel.receive(MAX_CONTROL_BODY) {
                Ok(Some(frame)) => frame,
                // The end of the stream is on its way.
                Ok(None) => continue,
                Err(_) => return frames > 0,
            };
            let again = wire::encode(frame.kind, &frame.body);
            // All but the version.
            assert_eq!(again[10..], unread[10..again.len()]);
            (frames, unread) = (frames + 1, &unread[again.len()..]);
            assert_one_line(&wire::read_failure(&frame.body).to_string());
            if let Some(parts) = wire::unpack(&frame.body, 2) {
                assert!(frame.body.starts_with(&wire::pack(&parts)));
            }
        }
    },
};

/// A channel whose peer has said `bytes` and hung up.
fn channel_with(bytes: &[u8]) -> Channel {
    thread_local! {
        static LISTENER: TcpListener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    }
    LISTENER.with(|listener| {
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (own, _) = listener.accept().unwrap();
        peer.write_all(bytes).unwrap();
        // A reset, or the ports would soon all be waiting to be reused.
        let linger = SockRef::from(&own).set_linger(Some(Duration::ZERO));
        linger.and_then(|()| Channel::new(own)).unwrap()
    })
}

pub fn check_environment(lookup: &dyn Fn(&str) -> Option<String>, root: Option<&str>) {
    // With it, the job would be looked for among this process's ancestors.
    let lookup = |name: &str| lookup(name).filter(|_| name != "PMI_RANK");
    match launchers::read(&lookup, root) {
        Ok(None) => {}
        Ok(Some(launch)) => {
            assert!(launch.rank < launch.size && launch.size <= MAX_RANKS);
            if let Some(root) = launch.root.filter(|root| !root.to_string().ends_with(":0")) {
                assert_eq!(Root::parse(&root.to_string(), 0).ok(), Some(root));
            }
        }
        Err(why) => assert_one_line(&why.to_string()),
    }
}
