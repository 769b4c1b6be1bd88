//! Finds a worker's private pages, as `Documentation/admin-guide/mm/pagemap.rst` describes.
//!
//! A written page is one that is present or swapped out, and not a file's. Unlike KVM's dirty log, this
//! also sees what devices and KVM itself have written.
#![allow(unsafe_code)] // The PAGEMAP_SCAN ioctl.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_PFNZERO, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WRITTEN, PM_SCAN_WP_MATCHING,
    page_region, pm_scan_arg,
};
use rustix::ioctl::opcode;
use zerocopy::IntoBytes;

use crate::error::{Doing, Result};
use crate::page::{Mask, PAGE_SIZE, Page, PageSet, WINDOW_PAGES, Window};
use crate::parallel;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;
const REGIONS_PER_SCAN: usize = 128;
const PARTS: u32 = 16;
/// Looking at this many page table entries takes about as long as copying a page.
const SCANS_PER_COPY: usize = 64;

pub(super) struct Pagemap {
    file: File,
    address: u64,
    windows: u32,
}

#[derive(Default)]
pub(super) struct Private {
    pub data: PageSet,
    /// Pages known to be the kernel's zero page. Kernels before 6.7 report these as `data`.
    pub zeros: PageSet,
    /// Pages not written since they were marked, by [`Pagemap::track`] or by the pager as it copied them.
    pub unwritten: PageSet,
}

impl Pagemap {
    pub fn new(file: File, address: u64, windows: u32) -> Self {
        Self { file, address, windows }
    }

    /// `resident`, a guess at how many pages are mapped, decides how many threads look.
    pub fn private(&self, resident: usize) -> Result<Private> {
        let _phase = tracing::debug_span!("scan");
        let step = self.windows.div_ceil(PARTS);
        let parts: Vec<_> = (0..self.windows)
            .step_by(step as usize)
            .map(|first| first..self.windows.min(first + step))
            .collect();
        let found = parallel::map(&parts, resident / SCANS_PER_COPY, |(): &mut (), part| {
            let found = match self.scan(part.clone(), 0) {
                Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => self.read(part.clone()),
                other => other,
            };
            found.doing("find a guest's written pages")
        })?;
        // The scan of a dead process finds nothing, which looks like a guest that wrote nothing.
        self.check_alive().doing("find a guest's written pages")?;
        let mut private = Private::default();
        for Private { data, zeros, unwritten } in found {
            private.data.extend(&data);
            private.zeros.extend(&zeros);
            private.unwritten.extend(&unwritten);
        }
        Ok(private)
    }

    /// A read comes up short once the process has no memory.
    pub fn check_alive(&self) -> io::Result<()> {
        self.file.read_exact_at(&mut [0; 8], 0)
    }

    /// The pages that would fault if touched.
    pub fn absent(&self, window: Window) -> Result<Mask> {
        let entries = self.entries(window).doing("read a worker's page tables")?;
        Ok(Mask::from_fn(|slot| entries[slot] & (PRESENT | SWAPPED) == 0))
    }

    fn entries(&self, window: Window) -> io::Result<[u64; WINDOW_PAGES]> {
        let mut entries = [0_u64; WINDOW_PAGES];
        self.file
            .read_exact_at(entries.as_mut_bytes(), (self.address + window.offset()) / PAGE_SIZE as u64 * 8)?;
        Ok(entries)
    }

    pub fn read(&self, windows: Range<u32>) -> io::Result<Private> {
        let mut private = Private::default();
        for window in windows.map(Window) {
            let entries = self.entries(window)?;
            let written = |slot: usize| entries[slot] & (PRESENT | SWAPPED) != 0 && entries[slot] & FILE == 0;
            private.data.add(window, Mask::from_fn(written));
        }
        Ok(private)
    }

    /// Write-protects the private pages of `windows` in such a way that a write only clears the mark, and
    /// returns them. Windows that are not registered for that are passed over.
    pub fn track(&self, windows: Range<u32>) -> io::Result<PageSet> {
        Ok(self.scan(windows, PM_SCAN_WP_MATCHING)?.data)
    }

    /// Skips whatever has no page tables, so the cost follows what the guest has touched.
    fn scan(&self, windows: Range<u32>, flags: u32) -> io::Result<Private> {
        let mut regions = [page_region { start: 0, end: 0, categories: 0 }; REGIONS_PER_SCAN];
        let mut private = Private::default();
        let [mut start, end] =
            [windows.start, windows.end].map(|window| self.address + Window(window).offset());
        while start < end {
            let mut request = pm_scan_arg {
                size: size_of::<pm_scan_arg>() as u64,
                flags: flags.into(),
                start,
                end,
                walk_end: 0,
                vec: regions.as_mut_ptr() as u64,
                vec_len: regions.len() as u64,
                max_pages: 0,
                category_inverted: PAGE_IS_FILE.into(),
                category_mask: PAGE_IS_FILE.into(),
                category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
                return_mask: (PAGE_IS_PFNZERO | PAGE_IS_WRITTEN).into(),
            };
            let opcode = opcode::read_write::<pm_scan_arg>(b'f', 16);
            // SAFETY: the kernel writes only to `request` and to at most `vec_len` of `regions`.
            let found = unsafe { libc::ioctl(self.file.as_raw_fd(), opcode.into(), &raw mut request) };
            let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
            for region in &regions[..found] {
                let page = |address| {
                    u32::try_from((address - self.address) / PAGE_SIZE as u64).map_err(io::Error::other)
                };
                let (first, count) =
                    (Page(page(region.start)?), (page(region.end)? - page(region.start)?) as usize);
                let is = |category: u32| region.categories & u64::from(category) != 0;
                if is(PAGE_IS_PFNZERO) { &mut private.zeros } else { &mut private.data }
                    .add_run(first, count);
                if !is(PAGE_IS_WRITTEN) {
                    private.unwritten.add_run(first, count);
                }
            }
            start = request.walk_end;
        }
        Ok(private)
    }
}
