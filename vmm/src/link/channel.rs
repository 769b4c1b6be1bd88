//! A worker's Unix sockets: one for messages with file descriptors, and the wires of its guest.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::cmsg_space;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use crate::{Doing, Result};

/// The kernel takes at most 253 descriptors in one call.
const FDS_PER_CALL: usize = 250;
/// Far above the state of 32 vCPUs or the agent. It bounds what a broken worker makes the daemon allocate.
const MAX_MESSAGE: usize = 16 << 20;
const MAX_FDS: usize = 1 << 16;

/// A message is its length and its number of descriptors, then its postcard. The first descriptors ride on
/// the first byte, and each further batch on a filler byte at the end.
pub(crate) struct Channel {
    socket: UnixStream,
    sending: Mutex<()>,
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, sending: Mutex::default() }
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = postcard::to_extend(message, vec![0; 16]).map_err(io::Error::other)?;
        let header = [bytes.len() - 16, fds.len()];
        bytes[..16].copy_from_slice(header.as_bytes());

        let _sending = self.sending.lock();
        let mut batches = fds.chunks(FDS_PER_CALL);
        self.send_all(&bytes, batches.next().unwrap_or_default())?;
        batches.try_for_each(|batch| self.send_all(&[0], batch))
    }

    fn send_all(&self, mut bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(FDS_PER_CALL))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        while !bytes.is_empty() {
            let sent = retry_on_intr(|| {
                sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
            })?;
            control.clear();
            bytes = &bytes[sent..];
        }
        Ok(())
    }

    /// One thread at a time may receive.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut header = [0_usize; 2];
        let mut fds = Vec::new();
        self.receive_exact(header.as_mut_bytes(), &mut fds)?;
        let [len, fd_count] = header;
        ensure!(len <= MAX_MESSAGE && fd_count <= MAX_FDS, io::Error::other("the message is too large"));
        let mut bytes = vec![0; len];
        (&self.socket).read_exact(&mut bytes)?;
        for _ in 1..fd_count.div_ceil(FDS_PER_CALL) {
            self.receive_exact(&mut [0], &mut fds)?;
        }
        if fds.len() != fd_count {
            return Err(io::Error::other("descriptors were lost; the limit on open files may be too low"));
        }
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, fds))
    }

    fn receive_exact(&self, bytes: &mut [u8], fds: &mut Vec<OwnedFd>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(FDS_PER_CALL))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            recvmsg(&self.socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        (&self.socket).read_exact(&mut bytes[received.bytes..])
    }
}

/// The daemon's ends of a guest's serial port and network card.
pub(crate) struct Wires {
    pub console: Arc<UnixStream>,
    pub network: Arc<OwnedFd>,
}

impl Wires {
    /// Also returns the worker's ends, in the same order.
    pub fn new() -> Result<(Self, [OwnedFd; 2])> {
        let pair = |kind| {
            socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
                .doing("create a socket for a worker")
        };
        let (console, their_console) = pair(SocketType::STREAM)?;
        let (network, their_network) = pair(SocketType::SEQPACKET)?;
        let ours = Self { console: Arc::new(console.into()), network: network.into() };
        Ok((ours, [their_console, their_network]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_carries_more_descriptors_than_one_call_can() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (ours, theirs) = (Channel::new(ours), Channel::new(theirs));
        let file = std::fs::File::open("/dev/null").unwrap();
        ours.send(&"many", &[file.as_fd(); 501]).unwrap();
        ours.send(&"none", &[]).unwrap();
        for (text, count) in [("many", 501), ("none", 0)] {
            let (message, fds) = theirs.receive::<String>().unwrap();
            assert_eq!((message.as_str(), fds.len()), (text, count));
        }
    }
}
