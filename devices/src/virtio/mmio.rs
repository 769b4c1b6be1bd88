//! Puts a virtio device behind a lock, a register window, a doorbell and an interrupt line.

use std::sync::Arc;

use parking_lot::Mutex;
use virtio_bindings::virtio_mmio::{
    VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING, VIRTIO_MMIO_QUEUE_NOTIFY,
    VIRTIO_MMIO_STATUS,
};
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::registers::Registers;
use super::{Broken, Budget, Device, Ring, SavedRing};
use crate::{Error, GuestMemory, Interrupts, Result, Section, Sections, VirtioSlot};

/// A virtio device of any kind, as the bus sees it.
pub(crate) trait Transport {
    fn doorbell(&self) -> (u64, &EventFd);
    fn read(&self, offset: u32, data: &mut [u8]);
    fn write(&self, offset: u32, data: &[u8]);
    fn process(&self);
    fn save(&self) -> Section;
    fn restore(&self, sections: &mut Sections) -> Result<()>;
}

pub(crate) struct Mmio<D> {
    slot: VirtioSlot,
    memory: GuestMemory,
    interrupts: Arc<dyn Interrupts>,
    doorbell: EventFd,
    state: Mutex<State<D>>,
}

struct State<D> {
    registers: Registers,
    rings: Vec<Ring>,
    device: D,
}

fn new_rings<D: Device>() -> Vec<Ring> {
    (0..D::QUEUES).map(|_| Ring::new(D::QUEUE_SIZE)).collect()
}

impl<D: Device> Mmio<D> {
    pub fn new(
        device: D,
        slot: VirtioSlot,
        memory: &GuestMemory,
        interrupts: &Arc<dyn Interrupts>,
    ) -> Result<Self> {
        Ok(Self {
            slot,
            memory: memory.clone(),
            interrupts: interrupts.clone(),
            doorbell: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(Error::system("create a doorbell"))?,
            state: Mutex::new(State { registers: Registers::default(), rings: new_rings::<D>(), device }),
        })
    }

    pub fn with_device<R>(&self, action: impl FnOnce(&mut D) -> R) -> R {
        action(&mut self.state.lock().device)
    }

    /// Tells the driver to read the device's configuration again.
    pub fn announce_config(&self) {
        self.state.lock().registers.interrupt_status |= VIRTIO_MMIO_INT_CONFIG;
        self.interrupts.pulse(self.slot.line);
    }

    /// Asks for a round of [`Transport::process`].
    pub fn kick(&self) {
        // This fails only on a full counter, and then the doorbell is ringing already.
        let _ = self.doorbell.write(1);
    }
}

impl<D: Device> State<D> {
    /// Serves the queues and returns the causes of an interrupt.
    fn run_round(&mut self, memory: &GuestMemory, budget: &mut Budget) -> u32 {
        let Self { registers, rings, device } = self;
        device.use_features(registers.accepted_features);
        let in_ram = rings.iter().all(|ring| !ring.queue.ready() || ring.queue.is_valid(memory));
        let result = if in_ram { device.process(memory, rings, budget) } else { Err(Broken) };
        let mut causes = 0;
        for ring in rings {
            if ring.finish_round(memory) {
                causes |= VIRTIO_MMIO_INT_VRING;
            }
        }
        if result.is_err() {
            registers.demand_reset();
            device.reset();
            causes |= VIRTIO_MMIO_INT_CONFIG;
        }
        registers.interrupt_status |= causes;
        causes
    }

    /// The error says what is wrong with `saved`.
    fn restore(&mut self, saved: (Registers, Vec<SavedRing>, D::Saved)) -> Result<(), String> {
        let (registers, rings, device) = saved;
        registers.check_features::<D>()?;
        if rings.len() != D::QUEUES {
            return Err(format!("it has {} queues instead of {}", rings.len(), D::QUEUES));
        }
        let restore = |ring| Ring::restore(ring, D::QUEUE_SIZE).map_err(|error| error.to_string());
        self.rings = rings.into_iter().map(restore).collect::<Result<_, _>>()?;
        self.registers = registers;
        self.device.restore(device)
    }
}

impl<D: Device> Transport for Mmio<D> {
    fn doorbell(&self) -> (u64, &EventFd) {
        (self.slot.address + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY), &self.doorbell)
    }

    fn read(&self, offset: u32, data: &mut [u8]) {
        let state = self.state.lock();
        data.fill(0);
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            for (byte, value) in data.iter_mut().zip(state.device.config().into_iter().skip(start as usize)) {
                *byte = value;
            }
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = state.registers.read::<D>(&state.rings, offset).to_le_bytes();
        }
    }

    fn write(&self, offset: u32, data: &[u8]) {
        if offset == VIRTIO_MMIO_QUEUE_NOTIFY {
            return self.kick();
        }
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        let State { registers, rings, device } = &mut *self.state.lock();
        let was_live = registers.is_live();
        if (offset, value) == (VIRTIO_MMIO_STATUS, 0) {
            *registers = Registers::default();
            *rings = new_rings::<D>();
        } else {
            registers.write::<D>(rings, offset, value);
        }
        match (was_live, registers.is_live()) {
            // Drivers fill queues before they declare themselves ready.
            (false, true) => self.kick(),
            (true, false) => device.reset(),
            _ => {}
        }
    }

    fn process(&self) {
        // Cleared first, so that a ring during the round leads to another round.
        let _ = self.doorbell.read();
        let mut budget = Budget::new();
        let mut state = self.state.lock();
        let causes = if state.registers.is_live() { state.run_round(&self.memory, &mut budget) } else { 0 };
        // The guest's handler starts by reading a register, which needs the lock.
        drop(state);
        if causes != 0 {
            self.interrupts.pulse(self.slot.line);
        }
        if budget.is_spent() {
            self.kick();
        }
    }

    fn save(&self) -> Section {
        let State { registers, rings, device } = &*self.state.lock();
        let rings: Vec<_> = rings.iter().map(Ring::save).collect();
        Section::encode(D::NAME, D::VERSION, &(registers, rings, device.save()))
    }

    fn restore(&self, sections: &mut Sections) -> Result<()> {
        let saved = sections.take(D::NAME, D::VERSION)?;
        let mut state = self.state.lock();
        state.restore(saved).map_err(|reason| Error::invalid(D::NAME, reason))?;
        if state.registers.is_live() {
            self.kick();
        }
        Ok(())
    }
}
