//! What the first processes of a guest and of the emulated host both do, with no tools but system calls.
#![warn(missing_docs)]

mod modules;
mod network;

pub use modules::load_modules;
pub use network::bring_up_network;
