//! The register file of virtio-mmio version 2 (virtio 1.2, section 4.2.2).

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FAILED, VIRTIO_CONFIG_S_FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;

use super::{Device, Ring};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VENDOR: u32 = u32::from_le_bytes(*b"FORK");
const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

fn offered_features<D: Device>() -> u64 {
    D::FEATURES | TRANSPORT_FEATURES
}

/// The registers that belong to no queue. They are saved as they are, so a change here needs a new version of
/// every device's section.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Registers {
    status: u32,
    offered_half: u32,
    accepted_half: u32,
    pub accepted_features: u64,
    selected_queue: u32,
    pub interrupt_status: u32,
}

impl Registers {
    /// Whether the device may use its queues.
    pub fn is_live(&self) -> bool {
        const UP: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        self.status & (UP | VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED) == UP
    }

    pub fn demand_reset(&mut self) {
        self.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
    }

    pub fn read<D: Device>(&self, rings: &[Ring], offset: u32) -> u32 {
        let ring = rings.get(self.selected_queue as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => D::ID,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => match self.offered_half {
                0 => (offered_features::<D>() & 0xffff_ffff) as u32,
                1 => (offered_features::<D>() >> 32) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |ring| ring.queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => ring.is_some_and(|ring| ring.queue.ready()).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status,
            VIRTIO_MMIO_STATUS => self.status,
            // All ones means that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// Handles every write but a doorbell and a reset, which concern more than the registers.
    pub fn write<D: Device>(&mut self, rings: &mut [Ring], offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.offered_half = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => self.accepted_half = value,
            VIRTIO_MMIO_DRIVER_FEATURES => self.accept_features(value),
            VIRTIO_MMIO_QUEUE_SEL => self.selected_queue = value,
            VIRTIO_MMIO_INTERRUPT_ACK => self.interrupt_status &= !value,
            VIRTIO_MMIO_STATUS => self.add_status::<D>(rings, value),
            _ => self.write_queue(rings, offset, value),
        }
    }

    fn accept_features(&mut self, value: u32) {
        if self.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 && self.accepted_half < 2 {
            let shift = 32 * self.accepted_half;
            self.accepted_features =
                self.accepted_features & !(0xffff_ffff << shift) | u64::from(value) << shift;
        }
    }

    /// Only a reset clears status bits.
    fn add_status<D: Device>(&mut self, rings: &mut [Ring], mut value: u32) {
        if self.accepted_features & !offered_features::<D>() != 0
            || self.accepted_features & 1 << VIRTIO_F_VERSION_1 == 0
        {
            value &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.status |= value & 0xff;
        for ring in rings {
            ring.queue.set_event_idx(self.accepted_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
        }
    }

    fn write_queue(&mut self, rings: &mut [Ring], offset: u32, value: u32) {
        let Some(ring) = rings.get_mut(self.selected_queue as usize) else { return };
        let queue = &mut ring.queue;
        // The queue's own setters log bad values, and a guest must not be able to write to our log.
        let low = |old: u64| vm_memory::GuestAddress(old & !0xffff_ffff | u64::from(value));
        let high = |old: u64| vm_memory::GuestAddress(old & 0xffff_ffff | u64::from(value) << 32);
        let accepted = match offset {
            VIRTIO_MMIO_QUEUE_READY => return queue.set_ready(value == 1),
            _ if queue.ready() => return,
            VIRTIO_MMIO_QUEUE_NUM => queue.try_set_size(u16::try_from(value).unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.try_set_desc_table_address(low(queue.desc_table())),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.try_set_desc_table_address(high(queue.desc_table())),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.try_set_avail_ring_address(low(queue.avail_ring())),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.try_set_avail_ring_address(high(queue.avail_ring())),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.try_set_used_ring_address(low(queue.used_ring())),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.try_set_used_ring_address(high(queue.used_ring())),
            _ => return,
        };
        if accepted.is_err() {
            self.demand_reset();
        }
    }

    /// Refuses saved registers whose driver relies on more than the device offers.
    pub fn check_features<D: Device>(&self) -> Result<(), String> {
        let unknown = self.accepted_features & !offered_features::<D>();
        if self.status & VIRTIO_CONFIG_S_FEATURES_OK != 0 && unknown != 0 {
            return Err(format!("the driver uses features {unknown:#x}, which the device lacks"));
        }
        Ok(())
    }
}
