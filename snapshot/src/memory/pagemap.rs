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
    PAGE_IS_FILE, PAGE_IS_PFNZERO, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WPALLOWED, PAGE_IS_WRITTEN,
    PM_SCAN_WP_MATCHING, page_region, pm_scan_arg,
};
use rustix::ioctl::opcode;
use zerocopy::IntoBytes;

use crate::{Doing, Mask, PAGE_SIZE, Page, PageSet, Result, WINDOW_PAGES, Window, pages_in, parallel};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;
const REGIONS_PER_SCAN: usize = 512;
const PARTS: u32 = 16;
/// Looking at this many page table entries takes about as long as copying a page.
const SCANS_PER_COPY: usize = 64;

pub(super) struct Pagemap {
    pub file: File,
    pub address: u64,
    pub windows: u32,
}

/// What a worker has mapped.
#[derive(Default)]
pub(super) struct ScanResult {
    /// Pages that the worker has its own copy of.
    pub private: PageSet,
    /// Those of them that have not been written since they were marked.
    pub marked: PageSet,
    /// Pages known to be the kernel's zero page. Kernels before 6.7 report these as `private`.
    pub zeros: PageSet,
    /// Pages of layers, if they were asked for.
    pub shared: PageSet,
}

/// Which pages a scan looks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Query {
    Private,
    PrivateToMark,
    All,
    /// Absent pages too. For exactly this the kernel has a path that is ten times quicker.
    Unmarked,
}

impl ScanResult {
    /// The private pages that may differ from the image, given those whose marks prove nothing.
    pub fn maybe_changed(&self, unsure: &PageSet) -> PageSet {
        self.private.without(&self.marked.without(unsure))
    }

    pub fn extend(&mut self, Self { private, marked, zeros, shared }: &Self) {
        self.private.extend(private);
        self.marked.extend(marked);
        self.zeros.extend(zeros);
        self.shared.extend(shared);
    }
}

impl Pagemap {
    /// Looks in the windows that are `wanted`. `resident`, a guess at how many pages are mapped there, decides
    /// how many threads look.
    pub fn find(&self, wanted: impl Fn(Window) -> bool, query: Query, resident: usize) -> Result<ScanResult> {
        let parts = self.runs(wanted, self.windows.div_ceil(PARTS) as usize);
        let parts = parallel::map(&parts, resident / SCANS_PER_COPY, |(): &mut (), windows| {
            let found = match self.scan(pages_in(windows), query) {
                Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => self.read(windows.clone()),
                other => other,
            };
            found.doing("find a guest's written pages")
        })?;
        // The scan of a dead process finds nothing, which looks like a guest that wrote nothing.
        self.check_alive().doing("find a guest's written pages")?;
        let mut found = ScanResult::default();
        parts.iter().for_each(|part| found.extend(part));
        Ok(found)
    }

    /// The pages of the `wanted` windows that have no mark, be they private, shared or absent. The windows must be
    /// registered for marks.
    pub fn unmarked(&self, wanted: impl Fn(Window) -> bool) -> Result<PageSet> {
        let mut unmarked = PageSet::default();
        for windows in self.runs(wanted, usize::MAX) {
            let found =
                self.scan(pages_in(&windows), Query::Unmarked).doing("find a guest's written pages")?;
            unmarked.extend(&found.private);
        }
        Ok(unmarked)
    }

    /// The runs of `wanted` windows, each of at most `longest`.
    fn runs(&self, wanted: impl Fn(Window) -> bool, longest: usize) -> Vec<Range<u32>> {
        let mut runs = Vec::<Range<u32>>::new();
        for window in (0..self.windows).filter(|window| wanted(Window(*window))) {
            match runs.last_mut() {
                Some(last) if last.end == window && last.len() < longest => last.end += 1,
                _ => runs.push(window..window + 1),
            }
        }
        runs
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

    /// The way of kernels before 6.7. It leaves out shared pages, which those kernels map in groups.
    pub fn read(&self, windows: Range<u32>) -> io::Result<ScanResult> {
        let mut found = ScanResult::default();
        for window in windows.map(Window) {
            let entries = self.entries(window)?;
            let written = |slot: usize| entries[slot] & (PRESENT | SWAPPED) != 0 && entries[slot] & FILE == 0;
            found.private.add(window, Mask::from_fn(written));
        }
        Ok(found)
    }

    /// Marks the private pages of `window`, and returns them as they were. It finds nothing in a window that
    /// is not registered for marks.
    pub fn mark(&self, window: Window) -> io::Result<ScanResult> {
        self.scan(pages_in(&(window.0..window.0 + 1)), Query::PrivateToMark)
    }

    /// Skips whatever has no page tables, so the cost follows what the guest has touched.
    fn scan(&self, pages: Range<u32>, query: Query) -> io::Result<ScanResult> {
        let flags = if query == Query::PrivateToMark { PM_SCAN_WP_MATCHING } else { 0 };
        let mapped = PAGE_IS_PRESENT | PAGE_IS_SWAPPED;
        let all = PAGE_IS_WPALLOWED | PAGE_IS_WRITTEN | PAGE_IS_PFNZERO | PAGE_IS_FILE;
        let (inverted, all_of, any_of, returned) = match query {
            Query::Private | Query::PrivateToMark => (PAGE_IS_FILE, PAGE_IS_FILE, mapped, all),
            Query::All => (0, 0, mapped, all),
            Query::Unmarked => (0, PAGE_IS_WRITTEN, 0, PAGE_IS_WRITTEN),
        };
        let mut regions = [page_region { start: 0, end: 0, categories: 0 }; REGIONS_PER_SCAN];
        let mut found = ScanResult::default();
        let [mut start, end] = [pages.start, pages.end].map(|page| self.address + Page(page).offset());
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
                category_inverted: inverted.into(),
                category_mask: all_of.into(),
                category_anyof_mask: any_of.into(),
                return_mask: returned.into(),
            };
            let opcode = opcode::read_write::<pm_scan_arg>(b'f', 16);
            // SAFETY: the kernel writes only to `request` and to at most `vec_len` of `regions`.
            let count = unsafe { libc::ioctl(self.file.as_raw_fd(), opcode.into(), &raw mut request) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for region in &regions[..count] {
                let page = |address| {
                    u32::try_from((address - self.address) / PAGE_SIZE as u64).map_err(io::Error::other)
                };
                let first = Page(page(region.start)?);
                let count = (page(region.end)? - first.0) as usize;
                let is = |category: u32| region.categories & u64::from(category) != 0;
                if is(PAGE_IS_PFNZERO) {
                    found.zeros.add_run(first, count);
                } else if is(PAGE_IS_FILE) {
                    found.shared.add_run(first, count);
                } else {
                    found.private.add_run(first, count);
                    // Where no page can be marked, Linux 6.12 calls all of them written, and 7.3 none.
                    if is(PAGE_IS_WPALLOWED) && !is(PAGE_IS_WRITTEN) {
                        found.marked.add_run(first, count);
                    }
                }
            }
            start = request.walk_end;
        }
        Ok(found)
    }
}
