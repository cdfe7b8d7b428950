//! A connection's set-up socket: ordered, slow, and now and then cut, reset or refused.

use std::collections::VecDeque;

use super::world::{Place, RECEIVER, Thread, World};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::limits::SOCKET_SILENCE;
use crate::proto::SocketState;
use crate::proto::{LaneId, Note};

#[derive(Clone, Copy, Debug)]
pub enum Frame {
    Note(Note),
    /// Each with the wire that it is about.
    Offer(LaneId, usize),
    Answer(LaneId, usize),
}

pub struct Socket {
    pub delay: Nanos,
    cut_since: Option<Nanos>,
    connected: bool,
    next_dial: Nanos,
    /// For each side: what is on its way there, and what it has yet to learn.
    frames: [VecDeque<(Nanos, Frame)>; 2],
    renewed: [bool; 2],
    /// The sender's set-up is over.
    pub established: bool,
    pub gone: [bool; 2],
    /// Streams that wait at the receiver's listening socket.
    pub callers: Vec<usize>,
}

/// What one side finds on its socket.
pub struct News {
    pub frames: Vec<Frame>,
    pub link: SocketState,
    /// It is a new stream, so what was said on the last may have been lost.
    pub renewed: bool,
    pub timer: Option<Nanos>,
}

impl Socket {
    pub fn new(delay: Nanos) -> Self {
        Self {
            delay,
            cut_since: None,
            connected: true,
            next_dial: 0,
            frames: Default::default(),
            renewed: [false; 2],
            established: false,
            gone: [false; 2],
            callers: Vec::new(),
        }
    }

    /// What has arrived can still be read.
    fn lose(&mut self, since: Nanos) {
        self.connected = false;
        for frames in &mut self.frames {
            frames.retain(|&(time, _)| time <= since);
        }
    }

    fn notice_silence(&mut self, now: Nanos) {
        if let Some(since) = self.cut_since.filter(|since| now >= since + SOCKET_SILENCE) {
            self.lose(since);
        }
    }
}

impl World {
    fn stir_both(&mut self, connection: usize) {
        (0..2).for_each(|side| self.stir_monitor(Place { connection, side }));
    }

    pub fn set_socket_cut(&mut self, connection: usize, cut: bool) {
        let (now, socket) = (self.now, &mut self.sockets[connection]);
        socket.notice_silence(now);
        socket.cut_since = cut.then(|| socket.cut_since.unwrap_or(now));
        socket.next_dial = now + self.dice.spread(MILLISECOND, SECOND);
        self.stir_both(connection);
    }

    pub fn reset_socket(&mut self, connection: usize) {
        let (now, socket) = (self.now, &mut self.sockets[connection]);
        socket.lose(socket.cut_since.unwrap_or(now));
        socket.next_dial = now + self.dice.spread(MILLISECOND / 10, 10 * MILLISECOND);
        self.stir_both(connection);
    }

    /// The half's process has ended, or has let go of the connection.
    pub fn leave(&mut self, place: Place) {
        self.sockets[place.connection].gone[place.side] = true;
        if place.side == RECEIVER {
            for wire in std::mem::take(&mut self.sockets[place.connection].callers) {
                self.reset(wire, place.side);
            }
        }
        self.stir_monitor(place.peer());
    }

    pub fn say(&mut self, place: Place, frame: Frame) {
        let (peer, socket) = (place.peer(), &mut self.sockets[place.connection]);
        if socket.connected {
            let time = self.now + socket.delay;
            socket.frames[peer.side].push_back((time, frame));
            self.node(peer).signalled = true;
            self.wake(peer, Thread::Monitor, time);
        }
    }

    pub fn listen(&mut self, place: Place) -> News {
        let (now, peer) = (self.now, place.peer());
        let socket = &mut self.sockets[place.connection];
        socket.notice_silence(now);
        let (reachable, peer_is_gone) = (socket.cut_since.is_none(), socket.gone[peer.side]);
        let redials = !socket.connected && reachable && !peer_is_gone && now >= socket.next_dial;
        if redials {
            (socket.connected, socket.renewed) = (true, [true; 2]);
        }
        let queue = &mut socket.frames[place.side];
        let horizon = socket.cut_since.unwrap_or(now);
        let count = queue.iter().take_while(|due| due.0 <= horizon).count();
        let frames = queue.drain(..count).map(|(_, frame)| frame).collect();
        let link = match socket.connected {
            _ if peer_is_gone && reachable && queue.is_empty() => SocketState::Gone,
            true => SocketState::Up,
            false => SocketState::Lost,
        };
        let timer = match (socket.cut_since, link) {
            (Some(since), SocketState::Up) => Some(since + SOCKET_SILENCE),
            (None, SocketState::Lost) => Some(socket.next_dial.max(now + MILLISECOND)),
            (None, _) => queue.front().map(|&(time, _)| time),
            (Some(_), _) => None,
        };
        let renewed = std::mem::take(&mut socket.renewed[place.side]);
        if redials {
            self.stir_monitor(peer);
        }
        News {
            frames,
            link,
            renewed,
            timer,
        }
    }
}
