//! Guest memory inside the worker: one address range, mapped as the daemon's plans say.
#![allow(unsafe_code)] // Maps and unmaps the range.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mmap_anonymous, mprotect, munmap,
};

use super::{MapOp, Paging, Userfaultfd};
use crate::{Doing, PAGE_SIZE, Page, Result, WINDOW_SIZE, Window, pages_in};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// What a worker hands over so that the daemon can manage its guest's memory.
pub struct Handles {
    /// Where guest memory starts in the worker.
    pub address: u64,
    /// The worker's `/proc/self/pagemap`.
    pub pagemap: OwnedFd,
    /// The worker's `/proc/self/mem`.
    pub mem: OwnedFd,
    /// Without one, layers are loaded eagerly.
    pub userfaultfd: Option<Userfaultfd>,
}

/// The address range that holds a guest's RAM in its worker. The daemon's side is [`Memory`](crate::Memory).
pub struct GuestRam {
    /// One window longer than needed, so that windows can line up with page tables.
    reservation: Range<usize>,
    start: usize,
    len: usize,
    /// The worker holds this too. If the last holder closed it, waiting faults would be filled with zeros.
    uffd: Option<Userfaultfd>,
    released: Mutex<BTreeSet<Window>>,
}

impl GuestRam {
    /// Reserves `size` bytes of zeros, a whole number of windows.
    pub fn new(size: u64, uffd: Option<Userfaultfd>) -> Result<Self> {
        let len = usize::try_from(size).expect("a 64-bit host");
        assert!(len.is_multiple_of(WINDOW_SIZE), "memory comes in whole windows");
        // SAFETY: the kernel picks an address that nothing else uses.
        let base = unsafe { mmap_anonymous(ptr::null_mut(), len + WINDOW_SIZE, READ_WRITE, PRIVATE) }
            .doing("reserve guest memory")?
            .expose_provenance();
        let reservation = base..base + len + WINDOW_SIZE;
        let start = base.next_multiple_of(WINDOW_SIZE);
        let ram = Self { reservation, start, len, uffd, released: Mutex::default() };
        ram.advise(ram.as_ptr().cast(), len, Advice::LinuxHugepage)?;
        Ok(ram)
    }

    /// Valid for the whole size while `self` lives. The guest may change any byte at any time.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// Says where huge pages may go once the process turns them on. Only plain zeros may have them: in a
    /// layer, one would fill its holes.
    fn advise(&self, address: *mut c_void, len: usize, advice: Advice) -> Result<()> {
        debug_assert!(self.reservation.contains(&address.addr()));
        // SAFETY: the range is inside the reservation, and the advice changes no contents.
        match unsafe { madvise(address, len, advice) } {
            // This kernel has none.
            Err(Errno::INVAL) => Ok(()),
            advised => advised.doing("advise on huge pages"),
        }
    }

    /// Opens what the daemon needs to read, write and page in this memory from outside.
    pub fn handles(&self) -> Result<Handles> {
        let duplicate = |Userfaultfd { fd, tracks_writes }: &Userfaultfd| {
            fd.try_clone().map(|fd| Userfaultfd { fd, tracks_writes: *tracks_writes })
        };
        let userfaultfd = self.uffd.as_ref().map(duplicate).transpose();
        let mem = File::options().read(true).write(true).open("/proc/self/mem");
        Ok(Handles {
            address: self.start as u64,
            pagemap: File::open("/proc/self/pagemap").doing("open /proc/self/pagemap")?.into(),
            mem: mem.doing("open /proc/self/mem")?.into(),
            userfaultfd: userfaultfd.doing("duplicate the userfaultfd")?,
        })
    }

    fn part(&self, pages: &Range<u32>) -> Result<(*mut c_void, usize)> {
        let bytes = pages.start as usize * PAGE_SIZE..pages.end as usize * PAGE_SIZE;
        if bytes.is_empty() || bytes.end > self.len {
            return Err(Errno::RANGE).doing("map outside guest memory");
        }
        Ok((self.as_ptr().wrapping_add(bytes.start).cast(), bytes.len()))
    }

    /// Carries out a plan, while neither the guest nor its devices run.
    pub fn apply(&self, ops: &[MapOp], layers: &[OwnedFd]) -> Result<()> {
        let memfd = |place: usize| layers.get(place).ok_or(Errno::BADF).doing("find a layer to map");
        for MapOp { windows, layer, paging, patches } in ops {
            // KVM's worker for asynchronous faults may still be retrying a page here. Until the mapping is whole
            // and registered it must be refused, or it would give the guest a copy of a hole or an outdated page.
            let pages = pages_in(windows);
            self.map(&pages, layer.map(memfd).transpose()?, ProtFlags::empty())?;
            for (pages, layer) in patches {
                self.map(pages, Some(memfd(*layer)?), ProtFlags::empty())?;
            }
            let (address, len) = self.part(&pages)?;
            let is_plain = layer.is_none() && patches.is_empty() && *paging == Paging::Unregistered;
            let advice = if is_plain { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
            self.advise(address, len, advice)?;
            if *paging != Paging::Unregistered {
                let uffd = self.uffd.as_ref().ok_or(Errno::BADF).doing("page in without a userfaultfd")?;
                uffd.register(address as u64, len, paging.faults())?;
            }
            // SAFETY: the range is inside the reservation, into which no reference is ever made.
            unsafe { mprotect(address, len, MprotectFlags::READ | MprotectFlags::WRITE) }
                .doing("open guest memory")?;
        }
        Ok(())
    }

    /// Maps a layer's memfd, or zeros.
    fn map(&self, pages: &Range<u32>, memfd: Option<&OwnedFd>, prot: ProtFlags) -> Result<()> {
        let (address, len) = self.part(pages)?;
        let flags = PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is inside the reservation, into which no reference is ever made.
        let mapped = unsafe {
            match memfd {
                Some(memfd) => mmap(address, len, prot, flags, memfd, Page(pages.start).offset()),
                None => mmap_anonymous(address, len, prot, flags),
            }
        };
        mapped.map(drop).doing("map guest memory")
    }

    /// Gives the whole windows within a free range back to the host. They read as zeros afterwards, which
    /// takes a new mapping: `MADV_DONTNEED` would bring back the layer's old bytes.
    pub fn release(&self, offset: u64, len: u64) -> Result<()> {
        let window = WINDOW_SIZE as u64;
        let number = |index: u64| u32::try_from(index).unwrap_or(u32::MAX).min(Window::LIMIT);
        let windows = number(offset.div_ceil(window))..number(offset.saturating_add(len) / window);
        if !windows.is_empty() {
            let pages = pages_in(&windows);
            self.map(&pages, None, READ_WRITE)?;
            self.released.lock().extend(windows.map(Window));
            let (address, len) = self.part(&pages)?;
            self.advise(address, len, Advice::LinuxHugepage)?;
        }
        Ok(())
    }

    /// The windows released since the last call. The next seal must be told of them.
    pub fn take_released(&self) -> Vec<Window> {
        std::mem::take(&mut *self.released.lock()).into_iter().collect()
    }
}

impl Drop for GuestRam {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` reserved, and `as_ptr` is valid no longer.
        let _ = unsafe {
            munmap(ptr::with_exposed_provenance_mut(self.reservation.start), self.reservation.len())
        };
    }
}
