//! The block device (virtio 1.2, section 5.2), in blocks of one page.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};

use super::{Broken, Budget, Chain, Device, QUEUE_SIZE, QueueResult, Ring, Served};
use crate::layout::PAGE_SIZE;
use crate::{Disk, GuestMemory, MAX_DISK_TRANSFER};

const SECTOR_SIZE: u64 = 512;
const BLOCK_SIZE: u32 = 4096;
const SERIAL_NUMBER: &[u8; 20] = b"forkling\0\0\0\0\0\0\0\0\0\0\0\0";

/// A request's header and status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_SIZE: u32 = 64 * 1024;
const MAX_REQUEST: u64 = MAX_SEGMENTS as u64 * MAX_SEGMENT_SIZE as u64;
/// 1 GiB.
const MAX_ZERO_SECTORS: u32 = 1 << 21;

pub(crate) struct Block {
    disk: Box<dyn Disk>,
    size: u64,
    /// A driver that has not accepted `VIRTIO_BLK_F_FLUSH` takes every finished write to be durable (section 5.2.6.2).
    is_write_through: bool,
    /// The disk gets a copy, which the guest cannot change under it. Grown on demand, so that an
    /// idle sandbox does not pay for it.
    buffer: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    size: u64,
}

/// Why a request was not carried out.
#[derive(Clone, Copy)]
enum Failure {
    Io,
    Unsupported,
    /// The guest is not told, and waits.
    NotYet,
}

type Outcome<T = ()> = Result<T, Failure>;

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::WouldBlock { Self::NotYet } else { Self::Io }
    }
}

impl Block {
    pub fn new(disk: Box<dyn Disk>) -> Self {
        Self { disk, size: 0, is_write_through: true, buffer: Vec::new() }
    }

    pub fn set_size(&mut self, bytes: u64) {
        self.size = bytes - bytes % PAGE_SIZE;
    }

    /// Returns whether the disk was smaller.
    pub fn grow(&mut self, bytes: u64) -> bool {
        let before = self.size;
        self.set_size(bytes.max(before));
        self.size > before
    }

    fn serve(&mut self, memory: &GuestMemory, chain: Chain, budget: &mut Budget) -> Served {
        let mut request = chain.clone().reader(memory)?;
        let mut reply = chain.writer(memory)?;
        let mut status = reply.split_at(reply.available_bytes().checked_sub(1).ok_or(Broken)?)?;
        let code = match self.execute(&mut request, &mut reply, budget) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Io) => VIRTIO_BLK_S_IOERR,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Failure::NotYet) => return Ok(None),
        };
        status.write_all(&code.to_le_bytes()[..1])?;
        Ok(Some(reply.bytes_written() + 1))
    }

    fn flush(&mut self, budget: &mut Budget) -> Outcome {
        // A sync takes long, so other devices and the daemon get their turn after each.
        budget.spend_all();
        Ok(self.disk.flush()?)
    }

    fn finish_write(&mut self, budget: &mut Budget) -> Outcome {
        if self.is_write_through { self.flush(budget) } else { Ok(()) }
    }

    fn execute(&mut self, request: &mut Reader, reply: &mut Writer, budget: &mut Budget) -> Outcome {
        let kind: u32 = request.read_obj()?;
        let _reserved: u32 = request.read_obj()?;
        let sector: u64 = request.read_obj()?;
        match kind {
            VIRTIO_BLK_T_IN => {
                self.transfer(sector, reply.available_bytes(), budget, |disk, offset, data| {
                    disk.read(offset, data)?;
                    reply.write_all(data)
                })
            }
            VIRTIO_BLK_T_OUT => {
                self.transfer(sector, request.available_bytes(), budget, |disk, offset, data| {
                    request.read_exact(data)?;
                    disk.write(offset, data)
                })?;
                self.finish_write(budget)
            }
            VIRTIO_BLK_T_FLUSH => self.flush(budget),
            VIRTIO_BLK_T_DISCARD => self.zero(request, 0, budget),
            VIRTIO_BLK_T_WRITE_ZEROES => {
                self.zero(request, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP, budget)?;
                self.finish_write(budget)
            }
            VIRTIO_BLK_T_GET_ID => Ok(reply.write_all(SERIAL_NUMBER)?),
            _ => Err(Failure::Unsupported),
        }
    }

    fn transfer(
        &mut self,
        sector: u64,
        len: usize,
        budget: &mut Budget,
        mut step: impl FnMut(&mut dyn Disk, u64, &mut [u8]) -> io::Result<()>,
    ) -> Outcome {
        let offset = self.locate(sector, len as u64, MAX_REQUEST)?;
        budget.charge(len as u64);
        self.buffer.resize(self.buffer.len().max(len.min(MAX_DISK_TRANSFER)), 0);
        for done in (0..len).step_by(MAX_DISK_TRANSFER) {
            let data = &mut self.buffer[..(len - done).min(MAX_DISK_TRANSFER)];
            step(&mut *self.disk, offset + done as u64, data)?;
        }
        Ok(())
    }

    fn zero(&mut self, request: &mut Reader, allowed_flags: u32, budget: &mut Budget) -> Outcome {
        let sector: u64 = request.read_obj()?;
        let sectors: u32 = request.read_obj()?;
        let flags: u32 = request.read_obj()?;
        // The configuration allows one range a request.
        if flags & !allowed_flags != 0 || request.available_bytes() != 0 {
            return Err(Failure::Unsupported);
        }
        let len = u64::from(sectors) * SECTOR_SIZE;
        let offset = self.locate(sector, len, u64::from(MAX_ZERO_SECTORS) * SECTOR_SIZE)?;
        budget.charge(len / PAGE_SIZE);
        if len != 0 {
            self.disk.zero(offset, len)?;
        }
        Ok(())
    }

    /// Returns the byte offset of a range, if it is whole pages inside the disk.
    fn locate(&self, sector: u64, len: u64, max_len: u64) -> Outcome<u64> {
        let offset = sector.checked_mul(SECTOR_SIZE).ok_or(Failure::Io)?;
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.size);
        let is_allowed = inside && len <= max_len && (offset | len).is_multiple_of(PAGE_SIZE);
        is_allowed.then_some(offset).ok_or(Failure::Io)
    }
}

impl Device for Block {
    const NAME: &str = "block";
    const VERSION: u32 = 1;
    const ID: u32 = VIRTIO_ID_BLOCK;
    const FEATURES: u64 = 1 << VIRTIO_BLK_F_SIZE_MAX
        | 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_BLK_SIZE
        | 1 << VIRTIO_BLK_F_FLUSH
        | 1 << VIRTIO_BLK_F_DISCARD
        | 1 << VIRTIO_BLK_F_WRITE_ZEROES;
    const QUEUES: usize = 1;

    type Saved = Saved;

    fn config(&self) -> Vec<u8> {
        use std::mem::offset_of;
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        config[..8].copy_from_slice(&(self.size / SECTOR_SIZE).to_le_bytes());
        for (offset, value) in [
            (offset_of!(virtio_blk_config, size_max), MAX_SEGMENT_SIZE),
            (offset_of!(virtio_blk_config, seg_max), MAX_SEGMENTS),
            (offset_of!(virtio_blk_config, blk_size), BLOCK_SIZE),
            (offset_of!(virtio_blk_config, max_discard_sectors), MAX_ZERO_SECTORS),
            (offset_of!(virtio_blk_config, max_discard_seg), 1),
            (offset_of!(virtio_blk_config, discard_sector_alignment), BLOCK_SIZE / 512),
            (offset_of!(virtio_blk_config, max_write_zeroes_sectors), MAX_ZERO_SECTORS),
            (offset_of!(virtio_blk_config, max_write_zeroes_seg), 1),
        ] {
            config[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        }
        config[offset_of!(virtio_blk_config, write_zeroes_may_unmap)] = 1;
        config
    }

    fn use_features(&mut self, accepted: u64) {
        self.is_write_through = accepted & 1 << VIRTIO_BLK_F_FLUSH == 0;
    }

    fn process(&mut self, memory: &GuestMemory, rings: &mut [Ring], budget: &mut Budget) -> QueueResult {
        rings[0].drain(memory, budget, |chain, budget| self.serve(memory, chain, budget))
    }

    fn reset(&mut self) {}

    fn save(&self) -> Saved {
        let Self { disk: _, size, is_write_through: _, buffer: _ } = *self;
        Saved { size }
    }

    fn restore(&mut self, Saved { size }: Saved) -> Result<(), String> {
        if !size.is_multiple_of(PAGE_SIZE) {
            return Err(format!("a disk of {size} bytes is not whole pages"));
        }
        self.size = size;
        Ok(())
    }
}
