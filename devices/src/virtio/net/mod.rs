//! The network device (virtio 1.2, section 5.1). It only carries frames: the daemon decides where they may go.

mod connections;

use std::io::{Read, Write};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_CSUM, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU};

use self::connections::{Connections, Stale};
use super::{Budget, Device, QueueResult, Ring};
use crate::{GUEST_MAC, GuestMemory, MAX_FRAME, MTU};

/// Asks for no offload, and says that the frame is in one buffer.
const HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

pub(crate) struct Net {
    /// Carries one frame in each message.
    wire: OwnedFd,
    connections: Connections,
    /// A frame that waits for a buffer of the guest's. A restore loses it, as a network may.
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Net {
    pub fn has_connections(&self) -> bool {
        self.connections.any_is_open()
    }

    pub fn new(wire: OwnedFd) -> Self {
        Self { wire, connections: Connections::default(), incoming: Vec::new(), outgoing: Vec::new() }
    }

    /// Turns to another wire, and returns the old one.
    pub fn rewire(&mut self, wire: OwnedFd) -> OwnedFd {
        self.incoming.clear();
        std::mem::replace(&mut self.wire, wire)
    }

    fn receive(&mut self, memory: &GuestMemory, ring: &mut Ring, budget: &mut Budget) -> QueueResult {
        while !budget.is_spent()
            && self.has_incoming()
            && let Some(chain) = ring.pop(memory)?
        {
            let head = chain.head_index();
            let len = HEADER.len() + self.incoming.len();
            let mut writer = chain.writer(memory)?;
            if len <= writer.available_bytes() {
                writer.write_all(&HEADER).and_then(|()| writer.write_all(&self.incoming))?;
                ring.complete(memory, head, len)?;
                self.connections.received(&self.incoming);
            } else {
                ring.unpop();
            }
            budget.charge(len as u64);
            self.incoming.clear();
        }
        Ok(())
    }

    fn has_incoming(&mut self) -> bool {
        if self.incoming.is_empty() && !self.connections.next_reset(&mut self.incoming) {
            self.incoming.reserve(MAX_FRAME);
            // With the daemon gone, nothing comes.
            let _ = recv(&self.wire, rustix::buffer::spare_capacity(&mut self.incoming), RecvFlags::DONTWAIT);
        }
        !self.incoming.is_empty()
    }

    fn transmit(&mut self, memory: &GuestMemory, ring: &mut Ring, budget: &mut Budget) -> QueueResult {
        while !budget.is_spent()
            && let Some(chain) = ring.pop(memory)?
        {
            let head = chain.head_index();
            let mut reader = chain.reader(memory)?;
            reader.read_exact(&mut HEADER.clone())?;
            let len = reader.available_bytes();
            // An empty message would look like the end of the wire.
            if (1..=MAX_FRAME).contains(&len) {
                self.outgoing.resize(len, 0);
                reader.read_exact(&mut self.outgoing)?;
                if send(&self.wire, &self.outgoing, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
                    == Err(Errno::AGAIN)
                {
                    ring.unpop();
                    break;
                }
                self.connections.sent(&self.outgoing);
            }
            budget.charge(len as u64);
            ring.complete(memory, head, 0)?;
        }
        Ok(())
    }
}

impl Device for Net {
    const NAME: &str = "net";
    const VERSION: u32 = 1;
    const ID: u32 = VIRTIO_ID_NET;
    /// The guest may leave its checksums out, since the daemon's stack ends its connections.
    const FEATURES: u64 = 1 << VIRTIO_NET_F_CSUM | 1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MTU;
    const QUEUES: usize = 2;
    /// The guest keeps a whole frame's memory for each entry.
    const QUEUE_SIZE: u16 = 64;

    type Saved = Vec<Stale>;

    fn config(&self) -> Vec<u8> {
        [&GUEST_MAC[..], &[0; 4], &MTU.to_le_bytes()].concat()
    }

    fn process(&mut self, memory: &GuestMemory, rings: &mut [Ring], budget: &mut Budget) -> QueueResult {
        self.receive(memory, &mut rings[0], budget)?;
        self.transmit(memory, &mut rings[1], budget)
    }

    /// The guest's connections outlast its driver.
    fn reset(&mut self) {}

    fn save(&self) -> Self::Saved {
        let Self { wire: _, connections, incoming: _, outgoing: _ } = self;
        connections.save()
    }

    fn restore(&mut self, saved: Self::Saved) -> Result<(), String> {
        self.connections = Connections::restore(saved)?;
        Ok(())
    }
}
