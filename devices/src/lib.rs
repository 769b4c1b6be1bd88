//! The serial port and the virtio block, vsock, entropy, balloon and network devices of a sandbox.
//!
//! The devices reach the machine only through [`Wiring`], so they run and are tested without KVM. Two kinds of
//! thread drive one [`Devices`]:
//!
//! - Each vCPU thread passes on the guest's port and MMIO accesses.
//! - One thread waits for [`Devices::events`] and calls [`Devices::process`], which serves the queues.
//!
//! [`Devices::save`] gives their state as named, versioned [`Section`]s.
//!
//! # Example
//!
//! Print to the serial port as a guest would, and copy the devices' state to another machine:
//!
//! ```
//! use forkling_devices::{Devices, Error, Wiring};
//!
//! fn print_and_fork(parent: Wiring, child: Wiring) -> Result<Devices, Error> {
//!     let parent = Devices::new(parent)?;
//!     // The line comes out of the wiring's `console` socket.
//!     parent.port_write(0x3f8, b"hello\n");
//!
//!     let child = Devices::new(child)?;
//!     child.restore(parent.save())?;
//!     Ok(child)
//! }
//! ```
#![warn(missing_docs)]

mod bus;
mod error;
mod layout;
mod poller;
mod section;
mod serial;
mod virtio;
mod wiring;

pub use bus::{Devices, PortEffect};
pub use error::{Error, Result};
pub use layout::{GATEWAY_MAC, GUEST_MAC, MAX_FRAME, MTU, SERIAL_LINE, VIRTIO_SLOTS, VirtioSlot};
pub use section::{Section, Sections};
pub use wiring::{Disk, FreePages, GuestMemory, Interrupts, MAX_DISK_TRANSFER, Wiring};
