//! The balloon device (virtio 1.2, section 5.5), used only for free page reporting.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::{Broken, Budget, Device, QueueResult, Ring};
use crate::layout::PAGE_SIZE;
use crate::{FreePages, GuestMemory};

const F_REPORTING: u64 = 1 << 5;

pub(crate) struct Balloon {
    pub free_pages: Box<dyn FreePages>,
}

impl Device for Balloon {
    const NAME: &str = "balloon";
    const VERSION: u32 = 1;
    const ID: u32 = VIRTIO_ID_BALLOON;
    const FEATURES: u64 = F_REPORTING;
    /// Linux gives no number to the queues of absent features, so reporting is queue 2, not 4.
    const QUEUES: usize = 3;

    type Saved = ();

    /// The balloon's target size is always zero.
    fn config(&self) -> Vec<u8> {
        vec![0; 16]
    }

    fn process(&mut self, memory: &GuestMemory, rings: &mut [Ring], budget: &mut Budget) -> QueueResult {
        let [inflate, deflate, reporting] = rings else { return Err(Broken) };
        inflate.drain(memory, budget, |_, _| Ok(Some(0)))?;
        deflate.drain(memory, budget, |_, _| Ok(Some(0)))?;
        reporting.drain(memory, budget, |chain, budget| {
            for range in chain {
                let address = range.addr();
                let len = u64::from(range.len());
                let in_ram = memory
                    .find_region(address)
                    .is_some_and(|region| len <= region.last_addr().0 - address.0 + 1);
                if in_ram && len != 0 && (address.0 | len).is_multiple_of(PAGE_SIZE) {
                    self.free_pages.release(address, len);
                }
                // Releasing a page is far cheaper than copying it.
                budget.charge(len / 64);
            }
            Ok(Some(0))
        })
    }

    fn reset(&mut self) {}

    fn save(&self) {
        let Self { free_pages: _ } = self;
    }

    fn restore(&mut self, (): ()) -> Result<(), String> {
        Ok(())
    }
}
