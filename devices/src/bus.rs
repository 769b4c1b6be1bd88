//! Routes port accesses, MMIO accesses and host events to the devices, and saves them as a set.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use vmm_sys_util::eventfd::EventFd;

use crate::poller::{Poller, Source};
use crate::serial::Serial;
use crate::virtio::{Balloon, Block, Mmio, Net, Rng, Transport, Vsock};
use crate::{Result, Section, Sections, VIRTIO_SLOTS, Wiring};

const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
const I8042_COMMAND: u16 = 0x64;
const I8042_RESET: u8 = 0xfe;
const ACPI_SLEEP_CONTROL: u16 = 0x600;
const ACPI_SLEEP_STATUS: u16 = 0x601;
const ACPI_SLEEP_ENABLE: u8 = 1 << 5;

/// What a port write asks of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEffect {
    /// Nothing: the guest runs on.
    None,
    /// The guest asked the keyboard controller for a reset.
    Reset,
    /// The guest entered ACPI's power-off state.
    PowerOff,
}

/// All devices of one machine. Each has its own lock, so vCPUs rarely wait for one another.
pub struct Devices {
    poller: Arc<Poller>,
    serial: Mutex<Serial>,
    block: Mmio<Block>,
    vsock: Mmio<Vsock>,
    rng: Mmio<Rng>,
    balloon: Mmio<Balloon>,
    net: Mmio<Net>,
}

impl Devices {
    /// Makes devices in their power-on state, ready to be booted or restored.
    pub fn new(wiring: Wiring) -> Result<Self> {
        let Wiring { memory, interrupts, disk, free_pages, console, network } = wiring;
        let poller = Arc::new(Poller::new()?);
        let [block, vsock, rng, balloon, net] = VIRTIO_SLOTS;
        let streams = Vsock::new()?;
        poller.watch(&streams.as_fd(), Source::Streams)?;
        poller.watch_changes(&network, Source::Wire)?;
        // That an empty wire has room is no work.
        drop(poller.ready()?);
        let devices = Self {
            serial: Mutex::new(Serial::new(console, interrupts.clone(), poller.clone())?),
            block: Mmio::new(Block::new(disk), block, &memory, &interrupts)?,
            vsock: Mmio::new(streams, vsock, &memory, &interrupts)?,
            rng: Mmio::new(Rng, rng, &memory, &interrupts)?,
            balloon: Mmio::new(Balloon { free_pages }, balloon, &memory, &interrupts)?,
            net: Mmio::new(Net::new(network), net, &memory, &interrupts)?,
            poller,
        };
        for (transport, source) in devices.transports().into_iter().zip(Source::DOORBELLS) {
            devices.poller.watch(transport.doorbell().1, source)?;
        }
        Ok(devices)
    }

    /// Sets the disk's size before a cold boot. A restore brings its own.
    pub fn set_disk_size(&self, bytes: u64) {
        self.block.with_device(|block| block.set_size(bytes));
    }

    /// After a restore: if the disk is now larger than the guest knew it, tells the guest.
    pub fn grow_disk(&self, bytes: u64) {
        if self.block.with_device(|block| block.grow(bytes)) {
            self.block.announce_config();
        }
    }

    /// Each device's `QueueNotify` address, with an eventfd that stands for any write to it.
    pub fn doorbells(&self) -> Vec<(u64, &EventFd)> {
        self.transports().into_iter().map(Transport::doorbell).collect()
    }

    /// Reads `port` once for each byte of `data`.
    pub fn port_read(&self, port: u16, data: &mut [u8]) {
        match port {
            _ if SERIAL_PORTS.contains(&port) => self.serial.lock().read(serial_register(port), data),
            // Linux waits for the keyboard controller to be idle before it asks for a reset.
            I8042_COMMAND | ACPI_SLEEP_CONTROL | ACPI_SLEEP_STATUS => data.fill(0),
            _ => data.fill(0xff),
        }
    }

    /// Writes each byte of `data` to `port`.
    pub fn port_write(&self, port: u16, data: &[u8]) -> PortEffect {
        if SERIAL_PORTS.contains(&port) {
            self.serial.lock().write(serial_register(port), data);
            return PortEffect::None;
        }
        let effect = match (port, data) {
            (I8042_COMMAND, [I8042_RESET, ..]) => PortEffect::Reset,
            (ACPI_SLEEP_CONTROL, [value, ..]) if value & ACPI_SLEEP_ENABLE != 0 => PortEffect::PowerOff,
            _ => return PortEffect::None,
        };
        self.serial.lock().flush();
        effect
    }

    /// Reads a device register at a guest physical address. Where there is no device, all bits are set.
    pub fn mmio_read(&self, address: u64, data: &mut [u8]) {
        match self.transport_at(address) {
            Some((transport, offset)) => transport.read(offset, data),
            None => data.fill(0xff),
        }
    }

    /// Writes a device register at a guest physical address. Where there is no device, nothing happens.
    pub fn mmio_write(&self, address: u64, data: &[u8]) {
        if let Some((transport, offset)) = self.transport_at(address) {
            transport.write(offset, data);
        }
    }

    /// A descriptor that is readable while [`process`](Self::process) has work.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Does one bounded round of work without blocking on the guest or on a socket. No request is
    /// left half done, and no other method touches guest memory.
    pub fn process(&self) -> Result<()> {
        let ready = self.poller.ready()?;
        if ready(Source::Console) {
            self.serial.lock().receive()?;
        }
        if ready(Source::FlushTimer) {
            self.serial.lock().timer_expired();
        }
        for (transport, source) in self.transports().into_iter().zip(Source::DOORBELLS) {
            if ready(source) || source.host_side().is_some_and(&ready) {
                transport.process();
            }
        }
        Ok(())
    }

    /// Joins `stream` to a new vsock connection to `guest_port`, once the guest's driver is up.
    /// The stream is closed if the guest refuses or too many connections are open.
    /// One in the background does not count in [`Self::has_connections`].
    pub fn connect(&self, guest_port: u32, stream: UnixStream, is_background: bool) {
        self.vsock.with_device(|vsock| vsock.connect(guest_port, stream, is_background));
        self.vsock.kick();
    }

    /// Whether the guest has a stream from the host, or a TCP connection to the outside.
    pub fn has_connections(&self) -> bool {
        self.vsock.with_device(|vsock| vsock.has_connections())
            || self.net.with_device(|net| net.has_connections())
    }

    /// Ends all that leads out of saved devices, as the end of their process would, and gives them a new
    /// console and wire. They must be restored before they run again.
    pub fn rewire(&self, console: UnixStream, network: OwnedFd) -> Result<()> {
        self.vsock.with_device(Vsock::disconnect);
        self.serial.lock().rewire(console)?;
        self.poller.watch_changes(&network, Source::Wire)?;
        let old = self.net.with_device(|net| net.rewire(network));
        self.poller.unwatch(&old)
    }

    /// Describes the devices, which keep running. vCPUs must be stopped, and `process` not running.
    pub fn save(&self) -> Vec<Section> {
        let mut sections = vec![self.serial.lock().save()];
        sections.extend(self.transports().map(Transport::save));
        sections
    }

    /// Gives fresh or rewired devices a saved state, without touching guest memory or raising an interrupt.
    /// The next [`process`](Self::process) looks at every queue, since doorbells are not saved.
    pub fn restore(&self, sections: Vec<Section>) -> Result<()> {
        let mut sections = Sections::new(sections);
        self.serial.lock().restore(&mut sections)?;
        for transport in self.transports() {
            transport.restore(&mut sections)?;
        }
        sections.finish()
    }

    /// In the order of [`VIRTIO_SLOTS`].
    fn transports(&self) -> [&dyn Transport; 5] {
        let Self { poller: _, serial: _, block, vsock, rng, balloon, net } = self;
        [block, vsock, rng, balloon, net]
    }

    fn transport_at(&self, address: u64) -> Option<(&dyn Transport, u32)> {
        self.transports().into_iter().zip(VIRTIO_SLOTS).find_map(|(transport, slot)| {
            let offset = address.checked_sub(slot.address).filter(|offset| *offset < slot.len)?;
            Some((transport, u32::try_from(offset).ok()?))
        })
    }
}

fn serial_register(port: u16) -> u8 {
    (port & 7) as u8
}
