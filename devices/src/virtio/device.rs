//! What a virtio device is, apart from the transport that carries it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Budget, QUEUE_SIZE, QueueResult, Ring};
use crate::GuestMemory;

pub(crate) trait Device: Send {
    /// The name of the device's saved section.
    const NAME: &str;
    /// The version of that section, which covers the transport's registers too.
    const VERSION: u32;
    const ID: u32;
    /// Feature bits beyond those of the transport.
    const FEATURES: u64;
    const QUEUES: usize;
    const QUEUE_SIZE: u16 = QUEUE_SIZE;

    type Saved: Serialize + DeserializeOwned;

    /// The device's configuration space.
    fn config(&self) -> Vec<u8>;

    /// Tells the device, before each round, which features the driver has accepted.
    fn use_features(&mut self, _accepted: u64) {}

    /// Serves the queues until they are empty, the device is blocked or the budget is spent.
    fn process(&mut self, memory: &GuestMemory, rings: &mut [Ring], budget: &mut Budget) -> QueueResult;

    /// Drops whatever depends on the driver, which has reset or broken the device.
    fn reset(&mut self);

    fn save(&self) -> Self::Saved;

    /// The error says what is wrong with `saved`.
    fn restore(&mut self, saved: Self::Saved) -> Result<(), String>;
}
