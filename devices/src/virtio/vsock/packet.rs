//! The header of a vsock packet (virtio 1.2, section 5.10.6).

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use virtio_queue::Reader;

pub(super) const HOST_CID: u64 = 2;
pub(super) const GUEST_CID: u64 = 3;
pub(super) const HEADER_LEN: usize = 44;
pub(super) const MAX_PAYLOAD: usize = 64 * 1024;

const TYPE_STREAM: u16 = 1;

/// Flags of [`Op::Shutdown`]: what the sender will no longer do.
pub(super) const NO_RECEIVE: u32 = 1;
pub(super) const NO_SEND: u32 = 2;
pub(super) const CLOSED: u32 = NO_RECEIVE | NO_SEND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    Invalid = 0,
    Request = 1,
    Response = 2,
    Reset = 3,
    Shutdown = 4,
    Data = 5,
    CreditUpdate = 6,
    CreditRequest = 7,
}

/// The two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Ports {
    pub host: u32,
    pub guest: u32,
}

/// A receiver's account of its buffer, which every packet carries.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Credit {
    pub capacity: u32,
    /// How many bytes have ever left the buffer; wraps around.
    pub forwarded: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub ports: Ports,
    pub op: Op,
    pub len: u32,
    pub flags: u32,
    pub credit: Credit,
}

impl Header {
    pub fn reset(ports: Ports) -> Self {
        Self { ports, op: Op::Reset, len: 0, flags: 0, credit: Credit::default() }
    }

    /// Reads a header that the guest sent. `None` if it is not from the guest to the host.
    pub fn read(packet: &mut Reader) -> io::Result<Option<Self>> {
        let cids: [u64; 2] = packet.read_obj()?;
        let [guest, host, len]: [u32; 3] = packet.read_obj()?;
        let [kind, op]: [u16; 2] = packet.read_obj()?;
        let [flags, capacity, forwarded]: [u32; 3] = packet.read_obj()?;
        let op = match (kind, op) {
            (_, 3) => Op::Reset,
            (TYPE_STREAM, 1) => Op::Request,
            (TYPE_STREAM, 2) => Op::Response,
            (TYPE_STREAM, 4) => Op::Shutdown,
            (TYPE_STREAM, 5) => Op::Data,
            (TYPE_STREAM, 6) => Op::CreditUpdate,
            (TYPE_STREAM, 7) => Op::CreditRequest,
            _ => Op::Invalid,
        };
        let header =
            Self { ports: Ports { host, guest }, op, len, flags, credit: Credit { capacity, forwarded } };
        Ok((cids == [GUEST_CID, HOST_CID]).then_some(header))
    }

    /// Writes a header for the guest to receive.
    pub fn write(&self, packet: &mut impl Write) -> io::Result<()> {
        let Self { ports, op, len, flags, credit } = *self;
        let mut bytes = [0; HEADER_LEN];
        let mut rest = &mut bytes[..];
        for cid in [HOST_CID, GUEST_CID] {
            rest.write_all(&cid.to_le_bytes())?;
        }
        let kind_and_op = u32::from(TYPE_STREAM) | (op as u32) << 16;
        for word in [ports.host, ports.guest, len, kind_and_op, flags, credit.capacity, credit.forwarded] {
            rest.write_all(&word.to_le_bytes())?;
        }
        packet.write_all(&bytes)
    }
}
