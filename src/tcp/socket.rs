//! The system calls of a lane.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use arrayvec::ArrayVec;

use super::info::Info;
use super::workers::demand;
use crate::clock::{MICROSECOND, Nanos};
use crate::memory::Span;
use crate::proto::Pulse;

fn of_span(span: Span) -> libc::iovec {
    libc::iovec {
        iov_base: span.address() as *mut _,
        iov_len: span.len() as usize,
    }
}

fn message(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes is a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    message
}

/// `None` means "not now".
fn transferred(result: isize) -> io::Result<Option<usize>> {
    match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
        Ok(count) => Ok(Some(count)),
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// The ranges of one write.
pub struct Parts<'a>(ArrayVec<libc::iovec, 3>, PhantomData<&'a [u8]>);

impl<'a> Parts<'a> {
    pub fn new() -> Self {
        Self(ArrayVec::new(), PhantomData)
    }

    pub fn push_bytes(&mut self, bytes: &'a [u8]) {
        if !bytes.is_empty() {
            self.0.push(libc::iovec {
                iov_base: bytes.as_ptr().cast_mut().cast(),
                iov_len: bytes.len(),
            });
        }
    }

    pub fn push_span(&mut self, span: Span) {
        self.0.extend((!span.is_empty()).then(|| of_span(span)));
    }

    /// Writes as far as there is room.
    pub fn write(&mut self, socket: BorrowedFd) -> io::Result<usize> {
        let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        let bytes = self.0.iter().map(|part| part.iov_len).sum();
        // SAFETY: each part is valid to read, as a slice or as a span.
        let result = demand::meter(bytes, || unsafe {
            match &mut self.0[..] {
                [only] => libc::send(fd, only.iov_base, only.iov_len, flags),
                parts => libc::sendmsg(fd, &message(parts), flags),
            }
        });
        Ok(transferred(result)?.unwrap_or(0))
    }
}

/// Reads into `body`, then `rest`. The end of the stream is an error.
pub fn read(socket: BorrowedFd, body: Span, rest: &mut [u8]) -> io::Result<usize> {
    let (fd, start) = (socket.as_raw_fd(), rest.as_mut_ptr().cast());
    // SAFETY: both parts are valid to write, one as a span and one as a slice.
    let result = demand::meter(body.len() as usize, || unsafe {
        if body.is_empty() {
            libc::recv(fd, start, rest.len(), libc::MSG_DONTWAIT)
        } else {
            let mut parts = [
                of_span(body),
                libc::iovec {
                    iov_base: start,
                    iov_len: rest.len(),
                },
            ];
            libc::recvmsg(fd, &mut message(&mut parts), libc::MSG_DONTWAIT)
        }
    });
    match transferred(result)? {
        Some(0) => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "the peer closed the stream",
        )),
        count => Ok(count.unwrap_or(0)),
    }
}

pub const fn watch(fd: RawFd, events: libc::c_short) -> libc::pollfd {
    libc::pollfd {
        fd,
        events,
        revents: 0,
    }
}

/// Sets each entry's `revents` without waiting. `false` if there are none.
pub fn poll(sockets: &mut [libc::pollfd]) -> bool {
    // SAFETY: the slice is valid to read and write.
    unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as _, 0) > 0 }
}

pub fn is_readable(socket: BorrowedFd) -> bool {
    poll(&mut [watch(socket.as_raw_fd(), libc::POLLIN)])
}

/// As `poll`, but sleeps until there are some, or a signal comes.
pub fn wait(sockets: &mut [libc::pollfd]) {
    // SAFETY: the slice is valid to read and write.
    unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as _, -1) };
}

/// Bytes that have been written and that the peer's kernel has not acknowledged.
pub fn backlog(socket: BorrowedFd) -> u32 {
    let mut bytes = libc::c_int::MAX;
    // SAFETY: the request writes one `int`, or on failure nothing.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as u32
}

/// The shortest round trip, if more is on its way than a delayed acknowledgement explains.
pub fn transit(socket: BorrowedFd) -> Option<Nanos> {
    let written = Some(backlog(socket)).filter(|&bytes| bytes > 0)?;
    let info = Info::of(socket);
    (written.saturating_sub(info.unsent_bytes) > info.segment_bytes)
        .then_some(u64::from(info.shortest_round_trip_micros) * MICROSECOND)
}

/// Also says whether the kernel holds nothing more to send.
pub fn pulse(socket: BorrowedFd) -> (Pulse, bool) {
    let info = Info::of(socket);
    // A full window is a slow peer and no fault, as long as its kernel answers window probes.
    let could_send = info.unsent_bytes > 0 && info.peer_window >= info.segment_bytes;
    let pulse = Pulse {
        heard: info.bytes_acknowledged,
        waiting: info.unacknowledged_segments > 0 || could_send || info.unanswered_probes > 1,
        round_trip: u64::from(info.round_trip_micros) * MICROSECOND,
        queueing: u64::from(
            info.round_trip_micros
                .saturating_sub(info.shortest_round_trip_micros),
        ) * MICROSECOND,
    };
    (pulse, info.has_delivered_all())
}
