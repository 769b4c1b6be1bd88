//! The memory engine without KVM: this process plays the worker, and plain loads and stores the guest.
#![allow(unsafe_code)] // Touches guest memory as a guest would.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::page::{PAGE_SIZE, WINDOW_PAGES};
use crate::{Error, Image, Layer, Result, Store, WINDOW_SIZE};

const USER_MODE_ONLY: i32 = 1;
const PAGES: usize = 4 * WINDOW_PAGES;
const SIZE: u64 = (PAGES * PAGE_SIZE) as u64;

struct Guest {
    ram: GuestRam,
    memory: Arc<Memory>,
    /// Closing the socket stands for the worker's exit.
    pager: Option<(UnixStream, JoinHandle<Result<()>>)>,
    /// The byte that each page is filled with.
    model: Vec<u8>,
    destination: Destination,
}

impl Guest {
    /// A worker that has been given no image.
    fn spare(store: &Store, lazy: bool) -> Self {
        // Faults made in user mode are all these tests need, and any user may catch those.
        let uffd = lazy.then(|| UserfaultfdSource::SystemCall.create_with(USER_MODE_ONLY).unwrap());
        let ram = GuestRam::new(SIZE, uffd).unwrap();
        let pid = ProcessId::new(rustix::process::getpid());
        let memory = Arc::new(Memory::new(store, pid, SIZE, ram.handles().unwrap()));
        let (ours, theirs) = UnixStream::pair().unwrap();
        let serving = memory.clone();
        let pager = Some((ours, thread::spawn(move || serving.serve(theirs.as_fd()))));
        Self { ram, memory, pager, model: Vec::new(), destination: Destination::Ram }
    }

    fn start(store: &Store, image: &Image, model: Vec<u8>, lazy: bool) -> Self {
        let mut guest = Self::spare(store, lazy);
        guest.load(image, model, Timing::Now);
        guest
    }

    /// Reads the pages that KVM would map, and returns their number.
    fn load(&mut self, image: &Image, model: Vec<u8>, timing: Timing) -> usize {
        let ready = self.memory.load(image, timing, |plan| self.apply(plan)).unwrap();
        self.model = model;
        let faults = self.faults();
        self.check(ready.iter().cloned().flatten().map(|page| page as usize));
        assert_eq!(self.faults(), faults, "a page that is ready needs no pager");
        ready.into_iter().flatten().count()
    }

    fn faults(&self) -> u64 {
        self.memory.faults.load(Ordering::Relaxed)
    }

    fn apply(&self, plan: &Plan) -> Result<()> {
        let fds: Vec<_> =
            plan.layers.iter().map(|l| l.memfd().unwrap().try_clone_to_owned().unwrap()).collect();
        self.ram.apply(&plan.ops, &fds)
    }

    fn page(&mut self, page: usize) -> &mut [u8] {
        // SAFETY: the page is inside the range, and only this thread touches it.
        unsafe { std::slice::from_raw_parts_mut(self.ram.as_ptr().add(page * PAGE_SIZE), PAGE_SIZE) }
    }

    fn write(&mut self, pages: impl Iterator<Item = usize>, byte: u8) {
        for page in pages {
            self.page(page).fill(byte);
            self.model[page] = byte;
        }
    }

    fn check(&mut self, pages: impl Iterator<Item = usize>) {
        for page in pages {
            let expected = [self.model[page]; PAGE_SIZE];
            assert!(*self.page(page) == expected, "page {page} should be all {}", expected[0]);
        }
    }

    fn seal(&self) -> Image {
        self.memory.released(&self.ram.take_released());
        let image = self.memory.seal(self.destination).unwrap();
        self.memory.settle::<Error>(|plan| self.apply(plan)).unwrap();
        image
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let (socket, pager) = self.pager.take().unwrap();
        drop(socket);
        pager.join().unwrap().unwrap();
    }
}

/// Stores the image and loads it through a new store, so that none of it is in RAM.
fn reload(store: &Store, folder: &std::path::Path, image: &Image) -> (Store, Image) {
    let checkpoint = store.checkpoint(image.clone(), Image::zeros(0), Vec::new());
    store.persist(&checkpoint).unwrap();
    store.compress().unwrap();
    let cold = Store::open(folder, folder).unwrap();
    let image = cold.load(checkpoint.id()).unwrap().memory.clone();
    (cold, image)
}

fn newest_layer(image: &Image) -> &Layer {
    image.owners().map(|(layer, _)| layer).find(|layer| Some(layer.id()) == image.newest).unwrap()
}

#[derive(Clone, Debug)]
enum Step {
    Write {
        first: usize,
        count: usize,
        stride: usize,
        byte: u8,
    },
    Read {
        first: usize,
        stride: usize,
    },
    Release(usize),
    Precopy,
    /// Changes where its later seals go.
    Tighten,
    /// Seals the guest, stores that, and takes the new layer out of RAM.
    Save,
    MarkColdPages,
    Learn,
    /// Seals the guest, and has the standby follow it.
    Standby {
        lazy: bool,
    },
    /// Seals the guest, and starts a child in the standby.
    Claim,
    Fork {
        cold: bool,
        lazy: bool,
        count: usize,
    },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..PAGES, prop_oneof![1..20usize, 1..PAGES], 1..9usize, 0..4u8)
            .prop_map(|(first, count, stride, byte)| Step::Write { first, count, stride, byte }),
        2 => (0..PAGES, 1..300usize).prop_map(|(first, stride)| Step::Read { first, stride }),
        2 => Just(Step::Precopy),
        1 => Just(Step::Tighten),
        2 => Just(Step::Save),
        2 => Just(Step::MarkColdPages),
        1 => Just(Step::Learn),
        2 => prop::bool::weighted(0.8).prop_map(|lazy| Step::Standby { lazy }),
        2 => Just(Step::Claim),
        1 => (0..4usize).prop_map(Step::Release),
        3 => (prop::bool::weighted(0.3), prop::bool::weighted(0.7), prop_oneof![3 => Just(1), 1 => Just(3)])
            .prop_map(|(cold, lazy, count)| Step::Fork { cold, lazy, count }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_guest_in_a_tree_has_exactly_its_own_memory(
        steps in prop::collection::vec((any::<prop::sample::Index>(), step()), 10..60),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), folder.path()).unwrap();
        let mut guests = vec![Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true)];
        let mut standby = None;
        for (which, step) in steps {
            // Leaning towards the newest guests makes deep trees.
            let index = guests.len() - 1 - which.index(guests.len().min(3));
            let guest = &mut guests[index];
            match step {
                Step::Write { first, count, stride, byte } => guest.write((first..PAGES).step_by(stride).take(count), byte),
                Step::Read { first, stride } => guest.check((first..PAGES).step_by(stride)),
                Step::Release(window) => {
                    guest.ram.release((window * WINDOW_SIZE) as u64, WINDOW_SIZE as u64).unwrap();
                    guest.model[window * WINDOW_PAGES..][..WINDOW_PAGES].fill(0);
                }
                Step::Precopy => guest.memory.precopy(guest.destination).unwrap(),
                Step::Tighten => guest.destination = Destination::Store,
                Step::Save => {
                    let image = guest.seal();
                    image.owners().for_each(|(layer, _)| layer.persist().unwrap());
                    store.release_from_ram(image.newest.unwrap());
                }
                Step::MarkColdPages => guest.memory.mark_cold_pages(0).unwrap(),
                Step::Learn => guest.memory.learn().unwrap(),
                // The engine gives a standby only descendants of its image, but any image must do.
                Step::Standby { lazy } => {
                    let standby = standby.get_or_insert_with(|| Guest::spare(&store, lazy));
                    standby.load(&guest.seal(), guest.model.clone(), Timing::Ahead);
                }
                Step::Claim => {
                    let mut child = standby.take().unwrap_or_else(|| Guest::spare(&store, true));
                    child.load(&guest.seal(), guest.model.clone(), Timing::Now);
                    guests.push(child);
                }
                Step::Fork { cold, lazy, count } => {
                    let image = guest.seal();
                    let nonzero = guest.model.iter().filter(|byte| **byte != 0).count();
                    assert_eq!(image.stored_pages(), nonzero as u64, "zero pages are never stored");
                    let (store, image) = if cold { reload(&store, folder.path(), &image) } else { (store.clone(), image) };
                    // The third of a crowd is mapped differently.
                    let model = guest.model.clone();
                    guests.extend((0..count).map(|_| Guest::start(&store, &image, model.clone(), lazy)));
                }
            }
        }
        guests.iter_mut().for_each(|guest| guest.check(0..PAGES));
    }
}

#[test]
fn a_long_history_of_scattered_writes_costs_no_more_mappings() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut guest = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    guest.write(0..PAGES, 255);
    guest.seal();
    for step in 0..100 {
        guest.write((usize::from(step) * 2..PAGES).step_by(256), step + 1);
        let image = guest.seal();
        assert_eq!(newest_layer(&image).pages().unwrap().count(), 8, "a layer holds only what changed");
        guest = Guest::start(&store, &image, guest.model.clone(), true);
    }
    let fresh = Guest::spare(&store, true);
    let mut mappings = 0;
    let count = |plan: &Plan| {
        mappings = plan.ops.len();
        fresh.apply(plan)
    };
    fresh.memory.load(&guest.seal(), Timing::Now, count).unwrap();
    assert_eq!(mappings, 1);
    guest.check(0..PAGES);
}

#[test]
fn touching_a_layers_holes_does_not_grow_it_unseen() {
    for lazy in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), folder.path()).unwrap();
        let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], lazy);
        parent.write((0..PAGES).filter(|page| page % 4 != 0), 1);
        let image = parent.seal();
        let mut child = Guest::start(&store, &image, parent.model.clone(), lazy);
        let allocated = || rustix::fs::fstat(newest_layer(&image).memfd().unwrap()).unwrap().st_blocks * 512;
        let before = allocated();
        child.check((0..PAGES).step_by(8));
        child.write((4..PAGES).step_by(8), 2);
        assert_eq!((allocated(), store.resident_bytes()), (before, before.cast_unsigned()));
        child.check(0..PAGES);
    }
}

#[test]
fn zeros_planted_in_a_layers_holes_hide_no_other_layers_pages() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    parent.write((0..PAGES).step_by(2), 1);
    let first = parent.seal();
    let mut standby = Guest::spare(&store, true);
    standby.load(&first, parent.model.clone(), Timing::Ahead);
    // Loading without a pager fills the holes, as any worker could.
    Guest::start(&store, &first, parent.model.clone(), false).check(0..PAGES);
    parent.write((3..PAGES).step_by(100), 2);
    let second = parent.seal();
    standby.load(&second, parent.model.clone(), Timing::Now);
    standby.check(0..PAGES);
    Guest::start(&store, &second, parent.model.clone(), true).check(0..PAGES);
}

#[test]
fn a_later_start_from_an_image_finds_its_pages_ready() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    parent.write(0..PAGES, 1);
    parent.seal();
    parent.write((0..PAGES).step_by(50), 2);
    let image = parent.seal();
    let start = || {
        let mut child = Guest::spare(&store, true);
        let ready = child.load(&image, parent.model.clone(), Timing::Now);
        child.write((7..PAGES).step_by(64), 3);
        child.memory.learn().unwrap();
        (ready, child.faults())
    };
    assert_eq!([start(), start()], [(0, 4), (PAGES / 64, 0)]);
}

#[test]
fn the_first_misses_in_a_prepared_window_get_only_their_neighbours() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    parent.write(0..PAGES, 1);
    parent.seal();
    parent.write((0..WINDOW_PAGES).step_by(4), 2);
    let image = parent.seal();
    let start = || {
        let mut child = Guest::start(&store, &image, parent.model.clone(), true);
        child.check(1..2);
        child.memory.learn().unwrap();
        child
    };
    start();
    let mut child = start();
    assert_eq!(child.faults(), 0);
    child.check([100, 200].into_iter());
    assert_eq!((child.faults(), child.memory.stats().unwrap().private_pages), (2, 8));
    child.check(0..WINDOW_PAGES);
    assert_eq!((child.faults(), child.memory.stats().unwrap().private_pages), (3, 128));
}

#[test]
fn only_a_guest_that_went_on_after_a_seal_gets_the_rest_of_a_window_that_it_waited_for() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    parent.write(0..PAGES, 1);
    let image = parent.seal();
    let (cold, image) = reload(&store, folder.path(), &Image { newest: None, ..image });
    let mut guest = Guest::start(&cold, &image, parent.model.clone(), true);
    let missing = |guest: &mut Guest, window: usize| {
        guest.check([window * WINDOW_PAGES].into_iter());
        guest.memory.fetch_likely().unwrap();
        !resident(&image, crate::Window(window.try_into().unwrap()), crate::Mask::FULL)
    };
    assert!(!missing(&mut guest, 0).is_empty());
    guest.seal();
    assert!(missing(&mut guest, 1).is_empty());
}

#[test]
fn a_crowd_shares_the_scattered_pages_that_it_only_reads() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    parent.write(0..PAGES, 1);
    parent.seal();
    parent.write((0..PAGES).step_by(16), 2);
    let image = parent.seal();
    let start = |_| {
        let mut child = Guest::start(&store, &image, parent.model.clone(), true);
        child.write((7..PAGES).step_by(32), 3);
        child.memory.learn().unwrap();
        child
    };
    let mut children = Vec::from_iter((0..3).map(start));
    children.iter_mut().for_each(|child| child.check(0..PAGES));
    let private = children.iter().map(|child| child.memory.stats().unwrap().private_pages);
    assert_eq!(Vec::from_iter(private), [192, 192, 64]);

    let last = children.last_mut().unwrap();
    last.write((0..PAGES).step_by(32), 4);
    Guest::start(&store, &last.seal(), last.model.clone(), true).check(0..PAGES);
    parent.check(0..PAGES);
}

#[test]
fn both_ways_of_reading_the_pagemap_find_the_written_pages() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut guest = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], false);
    guest.write(0..PAGES, 1);
    guest.seal();
    guest.check(0..PAGES);
    // More runs in a window than one scan returns.
    guest.write((0..PAGES).step_by(3), 2);
    let expected: Vec<_> = (0..2048).step_by(3).map(crate::Page).collect();
    assert_eq!(
        Vec::from_iter(guest.memory.scan(super::pagemap::Query::Private).unwrap().private.pages()),
        expected
    );
    assert_eq!(Vec::from_iter(guest.memory.pagemap.read(0..4).unwrap().private.pages()), expected);
}

#[test]
fn a_working_set_whose_storing_was_cut_short_is_stored_at_the_end() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), folder.path()).unwrap();
    let mut parent = Guest::start(&store, &Image::zeros(SIZE), vec![0; PAGES], true);
    parent.write(0..PAGES, 1);
    let (cold, image) = reload(&store, folder.path(), &parent.seal());
    let layer = cold.checkpoint(image, Image::zeros(0), Vec::new()).layers()[0].clone();
    let waited_for = Vec::from_iter(layer.pages().unwrap().pages().step_by(50));
    waited_for.iter().for_each(|page| _ = layer.fetch_faulted(*page).unwrap());

    cold.stop_compressing();
    cold.compress().unwrap();
    assert!(!cold.folder().working_set_path(layer.id()).exists());
    cold.store_working_sets().unwrap();
    let next = Store::open(folder.path(), folder.path()).unwrap();
    assert_eq!(crate::Layer::stored(next.layers(), layer.id()).fetch_working_set(), waited_for.len());
}
