//! What a virtio device is, apart from the transport that carries it.

mod balloon;
mod block;
mod mmio;
mod net;
mod registers;
mod ring;
mod rng;
mod vsock;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use balloon::Balloon;
pub(crate) use block::Block;
pub(crate) use mmio::{Mmio, Transport};
pub(crate) use net::Net;
use ring::Ring;
pub(crate) use rng::Rng;
pub(crate) use vsock::Vsock;

use crate::GuestMemory;

/// The driver broke a rule of the protocol, and the device stops until it is reset.
#[derive(Debug)]
pub(crate) struct Broken;

impl From<virtio_queue::Error> for Broken {
    fn from(_: virtio_queue::Error) -> Self {
        Self
    }
}

/// Reading or writing a request fails only when the driver made it too short.
impl From<std::io::Error> for Broken {
    fn from(_: std::io::Error) -> Self {
        Self
    }
}

/// The work left in one round, counted in bytes, so that a busy guest cannot put off a pause.
pub(crate) struct Budget(u64);

impl Budget {
    const ROUND: u64 = 2 << 20;
    /// What a request costs, however little it moves.
    const REQUEST: u64 = 4096;

    fn new() -> Self {
        Self(Self::ROUND)
    }

    fn charge(&mut self, bytes: u64) {
        self.0 = self.0.saturating_sub(bytes.max(Self::REQUEST));
    }

    /// Ends the round, and asks for another.
    fn spend_all(&mut self) {
        self.0 = 0;
    }

    fn is_spent(&self) -> bool {
        self.0 == 0
    }
}

pub(crate) trait Device: Send {
    /// The name of the device's saved section.
    const NAME: &str;
    /// The version of that section, which covers the transport's registers too.
    const VERSION: u32;
    const ID: u32;
    /// Feature bits beyond those of the transport.
    const FEATURES: u64;
    const QUEUES: usize;
    const QUEUE_SIZE: u16 = ring::QUEUE_SIZE;

    type Saved: Serialize + DeserializeOwned;

    /// The device's configuration space.
    fn config(&self) -> Vec<u8>;

    /// Tells the device, before each round, which features the driver has accepted.
    fn use_features(&mut self, _accepted: u64) {}

    /// Serves the queues until they are empty, the device is blocked or the budget is spent.
    fn process(
        &mut self,
        memory: &GuestMemory,
        rings: &mut [Ring],
        budget: &mut Budget,
    ) -> Result<(), Broken>;

    /// Drops whatever depends on the driver, which has reset or broken the device.
    fn reset(&mut self);

    fn save(&self) -> Self::Saved;

    /// The error says what is wrong with `saved`.
    fn restore(&mut self, saved: Self::Saved) -> Result<(), String>;
}
