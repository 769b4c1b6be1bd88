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
const REGIONS_PER_SCAN: usize = 512;
/// Up to this many unmarked pages in a window are taken to be private without asking.
const FEW: usize = 8;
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

enum Query {
    Private,
    PrivateToMark,
    /// Absent pages too. For exactly this the kernel has a path that is ten times quicker.
    Unmarked,
}

fn pages_in(windows: Range<u32>) -> Range<u32> {
    Window(windows.start).page(0).0..Window(windows.end).page(0).0
}

impl Private {
    fn extend(&mut self, Self { data, zeros, unwritten }: &Self) {
        self.data.extend(data);
        self.zeros.extend(zeros);
        self.unwritten.extend(unwritten);
    }
}

impl Pagemap {
    pub fn new(file: File, address: u64, windows: u32) -> Self {
        Self { file, address, windows }
    }

    /// `resident`, a guess at how many pages are mapped, decides how many threads look.
    pub fn private(&self, resident: usize) -> Result<Private> {
        let _phase = tracing::debug_span!("scan");
        self.private_within(&[pages_in(0..self.windows)], resident)
    }

    fn private_within(&self, ranges: &[Range<u32>], resident: usize) -> Result<Private> {
        let step = pages_in(0..self.windows.div_ceil(PARTS)).end;
        let split = |range: &Range<u32>| {
            let end = range.end;
            range.clone().step_by(step as usize).map(move |first| first..end.min(first + step))
        };
        let parts: Vec<_> = ranges.iter().flat_map(split).collect();
        let found = parallel::map(&parts, resident / SCANS_PER_COPY, |(): &mut (), part| {
            let found = match self.scan(part.clone(), Query::Private) {
                Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
                    self.read(Page(part.start).window().0..Page(part.end).window().0)
                }
                other => other,
            };
            found.doing("find a guest's written pages")
        })?;
        // The scan of a dead process finds nothing, which looks like a guest that wrote nothing.
        self.check_alive().doing("find a guest's written pages")?;
        let mut private = Private::default();
        found.iter().for_each(|part| private.extend(part));
        Ok(private)
    }

    /// All the private pages that are not marked, and perhaps a few others. `served` are the windows where
    /// the pager marks what it maps, in order, each with pages that are known to be absent.
    pub fn written(&self, served: &[(Window, Mask)], resident: usize) -> Result<Private> {
        let _phase = tracing::debug_span!("scan");
        let (mut sure, mut doubtful) = (PageSet::default(), Vec::<Range<u32>>::new());
        let mut doubt = |pages: Range<u32>| match doubtful.last_mut() {
            Some(last) if last.end == pages.start => last.end = pages.end,
            _ => doubtful.push(pages),
        };
        let mut next = 0;
        for run in served.chunk_by(|a, b| a.0.0 + 1 == b.0.0) {
            let windows = run[0].0.0..run[run.len() - 1].0.0 + 1;
            doubt(pages_in(next..windows.start));
            next = windows.end;
            let unmarked =
                self.scan(pages_in(windows), Query::Unmarked).doing("find a guest's written pages")?.data;
            for &(window, absent) in run {
                let pages = unmarked.mask(window) & !absent;
                if pages.count() <= FEW {
                    sure.add(window, pages);
                } else {
                    doubt(pages_in(window.0..window.0 + 1));
                }
            }
        }
        doubt(pages_in(next..self.windows));
        let elsewhere = resident.saturating_sub(served.iter().map(|(_, absent)| (!*absent).count()).sum());
        let crowded = doubtful
            .iter()
            .flat_map(|pages| pages.clone().step_by(WINDOW_PAGES))
            .filter(|page| served.binary_search_by_key(&Page(*page).window(), |entry| entry.0).is_ok());
        let mut found = self.private_within(&doubtful, elsewhere + crowded.count() * WINDOW_PAGES)?;
        found.data.extend(&sure);
        Ok(found)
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
        Ok(self.scan(pages_in(windows), Query::PrivateToMark)?.data)
    }

    /// Skips whatever has no page tables, so the cost follows what the guest has touched.
    fn scan(&self, pages: Range<u32>, query: Query) -> io::Result<Private> {
        let private =
            |flags| (flags, PAGE_IS_FILE, PAGE_IS_FILE, PAGE_IS_PRESENT | PAGE_IS_SWAPPED, PAGE_IS_PFNZERO);
        let (flags, inverted, all_of, any_of, also) = match query {
            Query::Private => private(0),
            Query::PrivateToMark => private(PM_SCAN_WP_MATCHING),
            Query::Unmarked => (0, 0, PAGE_IS_WRITTEN, 0, 0),
        };
        let mut regions = [page_region { start: 0, end: 0, categories: 0 }; REGIONS_PER_SCAN];
        let mut private = Private::default();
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
                return_mask: (PAGE_IS_WRITTEN | also).into(),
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
