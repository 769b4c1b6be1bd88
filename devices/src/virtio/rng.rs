//! The entropy device (virtio 1.2, section 5.4), fed by the host's `getrandom`.

use std::io::Write;

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Budget, Device, QueueResult, Ring};
use crate::GuestMemory;

/// `getrandom` is never interrupted or short up to this size.
const MAX_REQUEST: usize = 256;

pub(crate) struct Rng;

impl Device for Rng {
    const NAME: &str = "rng";
    const VERSION: u32 = 1;
    const ID: u32 = VIRTIO_ID_RNG;
    const FEATURES: u64 = 0;
    const QUEUES: usize = 1;

    type Saved = ();

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process(&mut self, memory: &GuestMemory, rings: &mut [Ring], budget: &mut Budget) -> QueueResult {
        rings[0].drain(memory, budget, |chain, _| {
            let mut writer = chain.writer(memory)?;
            let mut bytes = [0; MAX_REQUEST];
            let wanted = writer.available_bytes().min(MAX_REQUEST);
            let len = getrandom(&mut bytes[..wanted], GetRandomFlags::empty()).unwrap_or(0);
            writer.write_all(&bytes[..len])?;
            Ok(Some(len))
        })
    }

    fn reset(&mut self) {}

    fn save(&self) {
        let Self = self;
    }

    fn restore(&mut self, (): ()) -> Result<(), String> {
        Ok(())
    }
}
