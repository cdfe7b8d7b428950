//! Lines of JSON between a process and its child.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// One end of the socket. Clones share it, and one thread may send while another waits to receive.
#[derive(Clone)]
pub struct Channel(Arc<Socket>);

struct Socket {
    reader: Mutex<BufReader<UnixStream>>,
    writer: Mutex<UnixStream>,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> io::Result<Self> {
        Ok(Self(Arc::new(Socket {
            reader: Mutex::new(BufReader::new(socket.try_clone()?)),
            writer: Mutex::new(socket),
        })))
    }

    /// The child's end. It fails unless standard input is a socket.
    pub fn to_parent() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr()?;
        Self::new(socket)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let mut writer = self.0.writer.lock().unwrap_or_else(PoisonError::into_inner);
        writer.write_all(&line)
    }

    /// `None` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        let mut reader = self.0.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let mut line = String::new();
        reader.read_line(&mut line)?;
        // A process that is killed may leave half a line.
        if !line.ends_with('\n') {
            return Ok(None);
        }
        Ok(Some(serde_json::from_str(&line)?))
    }

    /// Every message until the other end closes, or sends something else.
    pub fn messages<T: DeserializeOwned>(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.receive().ok().flatten())
    }

    /// Has [`Self::receive`] fail after waiting this long.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        let writer = self.0.writer.lock().unwrap_or_else(PoisonError::into_inner);
        writer.set_read_timeout(Some(timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_that_arrive_together_are_all_received_and_half_of_one_is_not() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"1\n2\n3").unwrap();
        drop(theirs);
        let channel = Channel::new(ours).unwrap();
        let received = [(); 3].map(|()| channel.receive::<u8>().unwrap());
        assert_eq!(received, [Some(1), Some(2), None]);
    }
}
