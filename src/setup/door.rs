//! The process's one listening socket on each interface. A stream gets in only with the token of a
//! listener or of a connection, to which it is then handed.

use std::collections::{BTreeMap, VecDeque};
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};

use socket2::{Domain, Type};
use zerocopy::{FromZeros, IntoBytes};

use super::channel::Channel;
use super::monitor::{Ticket, Watched};
use super::wire::{Frame, Greeting, Token};
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::device::Interface;
use crate::error::{Doing, Result};
use crate::fork::{Socket, Withheld};
use crate::limits::MAX_LANES;
use crate::locks::{PerProcess, lock, try_lock};
use crate::random;

/// Streams that have not finished their greeting: how many are kept, and for how long.
const MAX_STRANGERS: usize = 32;
const STRANGER_TIME: Nanos = 10 * SECOND;

/// Streams that a token's owner has not yet taken.
const MAX_ARRIVALS: usize = 2 * MAX_LANES;

static DOORS: PerProcess<BTreeMap<SocketAddr, Weak<Door>>> = PerProcess::new();
static GUESTS: PerProcess<BTreeMap<Token, Arc<Guest>>> = PerProcess::new();

struct Guest {
    arrivals: Mutex<VecDeque<(Greeting, Socket)>>,
    /// Woken for each arrival.
    ticket: Option<Arc<Ticket>>,
}

/// A token, and the doors at which it is honoured until this is dropped.
pub struct Invitation {
    pub token: Token,
    guest: Arc<Guest>,
    doors: Vec<Arc<Door>>,
}

impl Invitation {
    pub fn new<'a>(
        interfaces: impl Iterator<Item = &'a Interface>,
        ticket: Option<Arc<Ticket>>,
    ) -> Result<Self> {
        let doors = interfaces.map(Door::at).collect::<Result<_>>()?;
        let mut token: Token = random::bytes()?;
        // NCCL's socket transport, given our handle by mistake, takes bytes 8 to 11 for its count of
        // sockets. Were that negative it would open none, and report success.
        token[11] &= 0x3f;
        let (token, guest) = (
            token,
            Arc::new(Guest {
                arrivals: Mutex::default(),
                ticket,
            }),
        );
        GUESTS.lock().insert(token, guest.clone());
        Ok(Self {
            token,
            guest,
            doors,
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.doors.iter().map(|door| door.address)
    }

    /// Does the monitor's work at the doors, so that set-up need not wait for its thread to run.
    pub fn hurry(&self) {
        self.doors.iter().for_each(|door| door.admit_if_free());
    }

    pub fn next_arrival(&self) -> Option<(Greeting, Socket)> {
        lock(&self.guest.arrivals).pop_front()
    }
}

impl Drop for Invitation {
    fn drop(&mut self) {
        GUESTS.lock().remove(&self.token);
    }
}

struct Stranger {
    stream: Socket,
    greeting: Greeting,
    read: usize,
    deadline: Nanos,
}

struct Door {
    listener: Withheld<TcpListener>,
    address: SocketAddr,
    strangers: Mutex<VecDeque<Stranger>>,
    ticket: Ticket,
}

impl Door {
    fn at(interface: &Interface) -> Result<Arc<Self>> {
        let mut doors = DOORS.lock();
        if let Some(door) = doors.get(&interface.address).and_then(Weak::upgrade) {
            return Ok(door);
        }
        let ticket = Ticket::new()?;
        let (listener, address) = listen(interface.address, &ticket).doing(format_args!(
            "listen on {} ({})",
            interface.name,
            interface.address.ip()
        ))?;
        let door = Arc::new(Self {
            listener,
            address,
            strangers: Mutex::default(),
            ticket,
        });
        door.ticket.start(Arc::<Self>::downgrade(&door));
        doors.insert(interface.address, Arc::downgrade(&door));
        Ok(door)
    }

    fn admit_if_free(&self) {
        if let Some(mut strangers) = try_lock(&self.strangers)
            && self.admit(&mut strangers).is_some()
        {
            // For its timer.
            self.ticket.wake();
        }
    }

    fn admit(&self, strangers: &mut VecDeque<Stranger>) -> Option<Nanos> {
        let now = clock::now();
        let waiting = std::mem::take(strangers)
            .into_iter()
            .filter(|stranger| now < stranger.deadline);
        strangers.extend(waiting.filter_map(|stranger| self.hear(stranger)));
        loop {
            match self.listener.accept() {
                Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                    let stranger = Stranger {
                        stream: Socket::new(stream),
                        greeting: Greeting::new_zeroed(),
                        read: 0,
                        deadline: now + STRANGER_TIME,
                    };
                    strangers.extend(
                        self.hear(stranger)
                            .filter(|stranger| self.ticket.watch(&stranger.stream).is_ok()),
                    );
                    if strangers.len() > MAX_STRANGERS {
                        strangers.pop_front();
                    }
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    return strangers.front().map(|s| s.deadline);
                }
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    static WARNING: std::sync::Once = std::sync::Once::new();
                    WARNING.call_once(|| {
                        log::warn!(
                            "cannot accept on {}: {cause}; see `ulimit -n`",
                            self.address
                        )
                    });
                    // No new event will come for the streams that are already waiting.
                    return Some(now + 100 * MILLISECOND);
                }
            }
        }
    }

    /// Returns the stranger if it may yet finish its greeting.
    fn hear(&self, mut stranger: Stranger) -> Option<Stranger> {
        let bytes = stranger.greeting.as_mut_bytes();
        match stranger.stream.read(&mut bytes[stranger.read..]) {
            Ok(0) => return None,
            Ok(count) => stranger.read += count,
            Err(cause) => return (cause.kind() == ErrorKind::WouldBlock).then_some(stranger),
        }
        if !Greeting::may_begin(&bytes[..stranger.read]) {
            return None;
        } else if stranger.read < bytes.len() {
            return Some(stranger);
        }
        let Stranger {
            stream, greeting, ..
        } = stranger;
        self.ticket.forget(&stream);
        let Some(guest) = GUESTS.lock().get(&greeting.token).cloned() else {
            Channel::new(stream).send(&Frame::Unknown);
            return None;
        };
        let mut arrivals = lock(&guest.arrivals);
        if arrivals.len() < MAX_ARRIVALS {
            arrivals.push_back((greeting, stream));
        }
        guest.ticket.iter().for_each(|ticket| ticket.wake());
        None
    }
}

impl Watched for Door {
    fn attend(&self, _: bool) -> Option<Nanos> {
        self.admit(&mut lock(&self.strangers))
    }
}

fn listen(
    address: SocketAddr,
    ticket: &Ticket,
) -> std::io::Result<(Withheld<TcpListener>, SocketAddr)> {
    let socket = socket2::Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.bind(&address.into())?;
    // Accepted streams inherit it.
    socket.set_tcp_nodelay(true)?;
    // The kernel keeps clients that have said nothing, so they cost us no descriptor.
    let seconds = (STRANGER_TIME / SECOND) as libc::c_int;
    let (value, length) = (
        (&raw const seconds).cast(),
        size_of_val(&seconds) as libc::socklen_t,
    );
    // SAFETY: the option's value is an int, and `length` is its size.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_DEFER_ACCEPT,
            value,
            length,
        )
    };
    socket.listen(i32::MAX)?;
    ticket.watch(&socket)?;
    let listener = TcpListener::from(socket);
    let address = listener.local_addr()?;
    Ok((Withheld::new(listener), address))
}
