//! The virtio devices, and the virtio-mmio transport that carries them.

mod balloon;
mod block;
mod device;
mod mmio;
mod net;
mod registers;
mod ring;
mod rng;
mod vsock;

pub(crate) use balloon::Balloon;
pub(crate) use block::Block;
use device::Device;
pub(crate) use mmio::{Mmio, Transport};
pub(crate) use net::Net;
use ring::{Broken, Budget, Chain, QUEUE_SIZE, QueueResult, Ring, SavedRing, Served};
pub(crate) use rng::Rng;
pub(crate) use vsock::Vsock;
