//! Writes boot data into guest memory.

use forkling_devices::GuestMemory;
use vm_memory::{Bytes, GuestAddress};

use crate::error::{Doing, Result, other};

pub(crate) fn write(memory: &GuestMemory, address: u64, bytes: &[u8]) -> Result<()> {
    memory.write_slice(bytes, GuestAddress(address)).map_err(other).doing("write to guest memory")
}
