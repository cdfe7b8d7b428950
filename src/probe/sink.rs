//! Where TCP flows end: a listener, and a thread that discards what its streams bring.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use crate::threads;

/// What a sink's kernel takes and acknowledges at once, even if its process does not run.
pub const UNATTENDED_BYTES: u64 = 1 << 20;
/// A sink forgets its oldest streams beyond this, since a dead path never closes them.
const MAX_STREAMS: usize = 256;

pub struct Sink {
    pub address: SocketAddr,
    /// The thread ends when this closes.
    _stop: UnixStream,
}

impl Sink {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let kind = Type::STREAM.nonblocking();
        let listener = Socket::new(Domain::for_address(address), kind, None)?;
        // A high mark enlarges the buffer for good, and below the mark acknowledgements never wait.
        for bytes in [4 * UNATTENDED_BYTES, UNATTENDED_BYTES] {
            set_low_water_mark(&listener, bytes as libc::c_int);
        }
        listener.bind(&address.into())?;
        listener.listen(MAX_STREAMS as i32)?;
        let address = listener.local_addr()?.as_socket().unwrap_or(address);
        let (_stop, stopped) = UnixStream::pair()?;
        threads::spawn("braid probe", move || discard(&listener, &stopped))?;
        Ok(Self { address, _stop })
    }
}

fn set_low_water_mark(socket: &Socket, bytes: libc::c_int) {
    let (fd, value) = (socket.as_raw_fd(), (&raw const bytes).cast());
    let length = size_of_val(&bytes) as libc::socklen_t;
    // SAFETY: the value is an int of that length.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, length) };
}

fn discard(listener: &Socket, stopped: &UnixStream) {
    let mut streams: Vec<Socket> = Vec::new();
    let mut nowhere = vec![MaybeUninit::uninit(); 4 * UNATTENDED_BYTES as usize];
    loop {
        let own = [stopped.as_fd(), listener.as_fd()];
        let all = own.into_iter().chain(streams.iter().map(AsFd::as_fd));
        let mut watched: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, PollTimeout::NONE);
        if watched[0].any() == Some(true) {
            return;
        }
        // MSG_TRUNC drops the bytes without copying them.
        let flags = libc::MSG_TRUNC | libc::MSG_DONTWAIT;
        streams.retain(|stream| match stream.recv_with_flags(&mut nowhere, flags) {
            Ok(count) => count > 0,
            Err(cause) => cause.kind() == ErrorKind::WouldBlock,
        });
        streams.extend(listener.accept().map(|(stream, _)| stream));
        streams.drain(..streams.len().saturating_sub(MAX_STREAMS));
    }
}
