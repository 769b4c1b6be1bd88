//! One split virtqueue: its notification rules, the checks on what a driver puts in it, and the bound on a round of work.

use serde::{Deserialize, Serialize};
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};

use crate::GuestMemory;

pub(super) const QUEUE_SIZE: u16 = 256;

pub(super) type Chain<'a> = DescriptorChain<&'a GuestMemory>;

/// The driver broke a rule of the protocol, and the device stops until it is reset.
#[derive(Debug)]
pub(crate) struct Broken;

/// The outcome of serving a queue.
pub(crate) type QueueResult<T = ()> = Result<T, Broken>;

/// How many bytes a request has written to the guest, or nothing if it must be tried again.
pub(super) type Served = QueueResult<Option<usize>>;

/// The queue fails on a bad descriptor. Reading or writing a request fails only when the driver made it too short.
impl<E: std::error::Error> From<E> for Broken {
    fn from(_: E) -> Self {
        Self
    }
}

/// The work left in one round, counted in bytes, so that a busy guest cannot put off a pause.
pub(crate) struct Budget(u64);

impl Budget {
    const ROUND: u64 = 2 << 20;
    /// What a request costs, however little it moves.
    const REQUEST: u64 = 4096;

    pub fn new() -> Self {
        Self(Self::ROUND)
    }

    pub fn charge(&mut self, bytes: u64) {
        self.0 = self.0.saturating_sub(bytes.max(Self::REQUEST));
    }

    /// Ends the round, and asks for another.
    pub fn spend_all(&mut self) {
        self.0 = 0;
    }

    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }
}

pub(crate) struct Ring {
    pub(super) queue: Queue,
    /// The driver has been asked to ring for the next buffer. Asking again would dirty a guest
    /// page in every restored copy.
    armed: bool,
    /// Buffers were returned in this round.
    used: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedRing {
    size: u16,
    ready: bool,
    event_index: bool,
    armed: bool,
    descriptor_table: u64,
    available_ring: u64,
    used_ring: u64,
    next_available: u16,
    next_used: u16,
}

impl Ring {
    pub(super) fn new(size: u16) -> Self {
        Self { queue: Queue::new(size).expect("the size is a power of two"), armed: false, used: false }
    }

    /// Takes the next request. After `None`, the driver rings the doorbell when it adds one.
    pub(super) fn pop<'a>(&mut self, memory: &'a GuestMemory) -> QueueResult<Option<Chain<'a>>> {
        if !self.queue.ready() {
            return Ok(None);
        }
        let mut next = self.queue.iter(memory)?.next();
        if next.is_none() && !self.armed {
            self.armed = true;
            // The driver may have added a request just before it saw that it has to ring.
            if self.queue.enable_notification(memory)? {
                next = self.queue.iter(memory)?.next();
            }
        }
        let Some(chain) = next else { return Ok(None) };
        self.armed = false;
        // The iterator ends silently at a loop or a bad index, and would follow a huge indirect table.
        match chain.clone().take(QUEUE_SIZE.into()).last() {
            Some(last) if !last.has_next() => Ok(Some(chain)),
            _ => Err(Broken),
        }
    }

    /// Gives back the request that `pop` just returned.
    pub(super) fn unpop(&mut self) {
        self.queue.go_to_previous_position();
    }

    pub(super) fn complete(&mut self, memory: &GuestMemory, head: u16, written: usize) -> QueueResult {
        self.queue.add_used(memory, head, u32::try_from(written).map_err(|_| Broken)?)?;
        self.used = true;
        Ok(())
    }

    /// Answers requests with `serve`, which returns how many bytes it wrote and charges for its work. If it
    /// returns nothing, the round ends and the request is tried again in the next.
    pub(super) fn drain(
        &mut self,
        memory: &GuestMemory,
        budget: &mut Budget,
        mut serve: impl FnMut(Chain, &mut Budget) -> Served,
    ) -> QueueResult {
        while !budget.is_spent()
            && let Some(chain) = self.pop(memory)?
        {
            let head = chain.head_index();
            budget.charge(0);
            let Some(written) = serve(chain, budget)? else {
                self.unpop();
                budget.spend_all();
                break;
            };
            self.complete(memory, head, written)?;
        }
        Ok(())
    }

    /// Ends a round, and says whether the driver wants an interrupt for it.
    pub(super) fn finish_round(&mut self, memory: &GuestMemory) -> bool {
        std::mem::take(&mut self.used) && self.queue.needs_notification(memory).unwrap_or(true)
    }

    pub(super) fn save(&self) -> SavedRing {
        // `used` is false between rounds.
        let Self { queue, armed, used: _ } = self;
        let state = queue.state();
        SavedRing {
            size: state.size,
            ready: state.ready,
            event_index: state.event_idx_enabled,
            armed: *armed,
            descriptor_table: state.desc_table,
            available_ring: state.avail_ring,
            used_ring: state.used_ring,
            next_available: state.next_avail,
            next_used: state.next_used,
        }
    }

    /// Addresses are checked when they are used, as a running guest's are.
    pub(super) fn restore(saved: SavedRing, max_size: u16) -> Result<Self, virtio_queue::Error> {
        let queue = Queue::try_from(QueueState {
            max_size,
            next_avail: saved.next_available,
            next_used: saved.next_used,
            event_idx_enabled: saved.event_index,
            size: saved.size,
            ready: saved.ready,
            desc_table: saved.descriptor_table,
            avail_ring: saved.available_ring,
            used_ring: saved.used_ring,
        })?;
        Ok(Self { queue, armed: saved.armed, used: false })
    }
}
