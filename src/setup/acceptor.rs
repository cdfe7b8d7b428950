//! The process's one listening socket on each interface. A stream gets in only with the token of a
//! listener, a set-up socket or a receive half, to which it is then handed.

use std::collections::{BTreeMap, VecDeque};
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, Once, Weak};

use socket2::{Domain, Type};
use zerocopy::{FromZeros, IntoBytes};

use super::socket::{Channel, REFUSAL_TIME};
use super::wire::{Envelope, Greeting, Token};
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::device::Interface;
use crate::error::{Doing, Error, Result};
use crate::fork::{Socket, Withheld};
use crate::limits::MAX_LANES;
use crate::locks::{PerProcess, lock, try_lock};
use crate::proto::Budget;
use crate::random;
use crate::runtime::{Device, Subscription, Watched};
use crate::tcp::is_readable;
use crate::telemetry::bulletin;

/// Streams that have not finished their greeting: how many are kept, and for how long.
const MAX_PENDING: usize = 32;
const GREETING_TIME: Nanos = 10 * SECOND;

/// Streams that a token's owner has not yet taken.
const MAX_ARRIVALS: usize = 2 * MAX_LANES;

static ACCEPTORS: PerProcess<BTreeMap<SocketAddr, Weak<Acceptor>>> = PerProcess::new();
static QUEUES: PerProcess<BTreeMap<Token, Arc<Queue>>> = PerProcess::new();

struct Queue {
    arrivals: Mutex<VecDeque<(Greeting, Socket)>>,
    /// Woken for each arrival.
    monitor: Arc<Subscription>,
}

/// A device's listening sockets.
#[derive(Clone)]
pub struct Acceptors(Vec<Arc<Acceptor>>);

impl Acceptors {
    /// Does the monitor's work at them, so that set-up need not wait for its thread to run.
    pub fn hurry(&self) -> Result<()> {
        self.0.iter().for_each(|acceptor| acceptor.admit_if_free());
        self.check()
    }

    /// The error says that streams have long been left waiting.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|it| match &*lock(&it.failure) {
            Some((why, since)) if clock::now() >= since + REFUSAL_TIME => Err(why.clone()),
            _ => Ok(()),
        })
    }
}

/// The streams that arrive with one token, which is honoured until this is dropped.
pub struct AcceptQueue {
    pub token: Token,
    queue: Arc<Queue>,
    pub acceptors: Acceptors,
}

impl AcceptQueue {
    pub fn new(device: &Device, monitor: Arc<Subscription>) -> Result<Self> {
        let at = |interface| Acceptor::at(interface, &device.process.descriptors);
        // An interface may have lost its address with its link. Its streams then arrive at another.
        let tried = Vec::from_iter(device.interfaces().map(at));
        let other = tried
            .iter()
            .find(|it| it.is_ok())
            .unwrap_or(&tried[0])
            .clone()?;
        let stand_in = |why: Error| {
            if bulletin::is_newly_broken(&why.to_string(), clock::now()) {
                log::warn!(
                    "{why}; new connections arrive at {} instead",
                    other.address.ip()
                );
            }
            other.clone()
        };
        let acceptors = Acceptors(
            tried
                .into_iter()
                .map(|it| it.unwrap_or_else(stand_in))
                .collect(),
        );
        let mut token: Token = random::bytes()?;
        // NCCL's socket transport, given our handle by mistake, takes bytes 8 to 11 for its count of
        // sockets. Were that negative it would open none, and report success.
        token[11] &= 0x3f;
        let (token, queue) = (
            token,
            Arc::new(Queue {
                arrivals: Mutex::default(),
                monitor,
            }),
        );
        QUEUES.lock().insert(token, queue.clone());
        Ok(Self {
            token,
            queue,
            acceptors,
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> + Clone {
        self.acceptors.0.iter().map(|acceptor| acceptor.address)
    }

    pub fn pop(&self) -> Option<(Greeting, Socket)> {
        lock(&self.queue.arrivals).pop_front()
    }
}

impl Drop for AcceptQueue {
    fn drop(&mut self) {
        QUEUES.lock().remove(&self.token);
    }
}

struct Pending {
    stream: Socket,
    greeting: Greeting,
    read: usize,
    deadline: Nanos,
}

struct Acceptor {
    listener: Withheld<TcpListener>,
    address: SocketAddr,
    pending: Mutex<VecDeque<Pending>>,
    /// Why streams cannot be accepted, and since when.
    failure: Mutex<Option<(Error, Nanos)>>,
    warning: Once,
    descriptors: Arc<Budget>,
    monitor: Subscription,
}

impl Acceptor {
    fn at(interface: &Interface, descriptors: &Arc<Budget>) -> Result<Arc<Self>> {
        let mut acceptors = ACCEPTORS.lock();
        if let Some(acceptor) = acceptors.get(&interface.address).and_then(Weak::upgrade) {
            return Ok(acceptor);
        }
        let monitor = Subscription::new()?;
        let (listener, address) = listen(interface.address, &monitor).doing(format_args!(
            "listen on {} ({})",
            interface.name,
            interface.address.ip()
        ))?;
        let acceptor = Arc::new(Self {
            listener,
            address,
            pending: Mutex::default(),
            failure: Mutex::default(),
            warning: Once::new(),
            descriptors: descriptors.clone(),
            monitor,
        });
        acceptor.monitor.start(Arc::<Self>::downgrade(&acceptor));
        acceptors.insert(interface.address, Arc::downgrade(&acceptor));
        Ok(acceptor)
    }

    fn admit_if_free(&self) {
        let next = try_lock(&self.pending).and_then(|mut pending| self.admit(&mut pending));
        next.inspect(|&time| self.monitor.wake_at(time));
    }

    fn admit(&self, pending: &mut VecDeque<Pending>) -> Option<Nanos> {
        let now = clock::now();
        let waiting = std::mem::take(pending)
            .into_iter()
            .filter(|caller| now < caller.deadline);
        pending.extend(waiting.filter_map(|caller| self.hear(caller)));
        loop {
            match self.listener.accept() {
                Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                    *lock(&self.failure) = None;
                    let caller = Pending {
                        stream: Socket::new(stream),
                        greeting: Greeting::new_zeroed(),
                        read: 0,
                        deadline: now + GREETING_TIME,
                    };
                    pending.extend(
                        self.hear(caller)
                            .filter(|caller| self.monitor.watch(&caller.stream).is_ok()),
                    );
                    if pending.len() > MAX_PENDING {
                        pending.pop_front();
                    }
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                // A lack of descriptors is reported even if no stream is waiting.
                Err(cause)
                    if cause.kind() == ErrorKind::WouldBlock
                        || !is_readable(self.listener.as_fd()) =>
                {
                    *lock(&self.failure) = None;
                    return pending.front().map(|s| s.deadline);
                }
                Err(cause) => {
                    self.descriptors.on_shortage(now);
                    let why = Error::refused(format_args!("accept on {}", self.address), cause);
                    let failure = &mut *lock(&self.failure);
                    let (why, since) = failure.get_or_insert((why, now));
                    if now >= *since + REFUSAL_TIME {
                        self.warning.call_once(|| why.report());
                    }
                    // No new event will come for the streams that are already waiting.
                    return Some(now + 20 * MILLISECOND);
                }
            }
        }
    }

    /// Returns the caller if it may yet finish its greeting.
    fn hear(&self, mut caller: Pending) -> Option<Pending> {
        let bytes = caller.greeting.as_mut_bytes();
        match caller.stream.read(&mut bytes[caller.read..]) {
            Ok(0) => return None,
            Ok(count) => caller.read += count,
            Err(cause) => return (cause.kind() == ErrorKind::WouldBlock).then_some(caller),
        }
        if !Greeting::may_begin(&bytes[..caller.read]) {
            return None;
        } else if caller.read < bytes.len() {
            return Some(caller);
        }
        let Pending {
            stream, greeting, ..
        } = caller;
        self.monitor.forget(&stream);
        let Some(queue) = QUEUES.lock().get(&greeting.token).cloned() else {
            Channel::new(stream).dismiss(&Envelope::Unknown);
            return None;
        };
        let mut arrivals = lock(&queue.arrivals);
        if arrivals.len() < MAX_ARRIVALS {
            arrivals.push_back((greeting, stream));
        }
        queue.monitor.wake();
        None
    }
}

impl Watched for Acceptor {
    fn attend(&self, _: bool) -> Option<Nanos> {
        self.admit(&mut lock(&self.pending))
    }
}

fn listen(
    address: SocketAddr,
    monitor: &Subscription,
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
    let seconds = (GREETING_TIME / SECOND) as libc::c_int;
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
    monitor.watch(&socket)?;
    let listener = TcpListener::from(socket);
    let address = listener.local_addr()?;
    Ok((Withheld::new(listener), address))
}
