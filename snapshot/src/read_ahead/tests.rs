//! Counts the requests that misses cause, with a bucket in memory.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tempfile::TempDir;

use super::*;
use crate::page::{PAGE_SIZE, PageSet};
use crate::read_ahead_policy::PIECES_PER_MISS;
use crate::{Error, LayerId, Object, Remote, Store};

/// Eight more than one miss allows.
const PIECES: usize = PIECES_PER_MISS + 8;
const PAGES_PER_PIECE: usize = 512;

/// The limit on threads is the process's, so these tests take turns.
static TURN: Mutex<()> = Mutex::new(());

struct Bucket {
    object: Object,
    bytes: Vec<u8>,
    frame_requests: AtomicUsize,
    piece_requests: AtomicUsize,
    refuses_pieces: AtomicBool,
    /// Requests for pieces wait while this is held for writing.
    gate: RwLock<()>,
}

impl Remote for Bucket {
    fn object(&self, _: LayerId) -> Option<Object> {
        Some(self.object)
    }

    fn url(&self, id: LayerId, object: Object) -> String {
        object.name(id)
    }

    fn read(&self, _: LayerId, _: Object, range: Range<u64>) -> Result<Vec<u8>> {
        if range.start.is_multiple_of(PIECE) && range.end != self.object.head {
            self.piece_requests.fetch_add(1, Ordering::SeqCst);
            drop(self.gate.read());
            if self.refuses_pieces.load(Ordering::SeqCst) {
                return Err(Error::Unavailable("it is away".into()));
            }
        } else {
            self.frame_requests.fetch_add(1, Ordering::SeqCst);
        }
        let [start, end] = [range.start, range.end].map(|offset| usize::try_from(offset).unwrap());
        Ok(self.bytes[start..end].to_vec())
    }

    fn working_set(&self, _: LayerId) -> Option<Vec<u8>> {
        None
    }

    fn offer_working_set(&self, _: LayerId, _: &Path) {}
}

/// A layer of [`PIECES`] pieces that only the bucket has. Each page is filled with its number.
fn remote_layer() -> (TempDir, Arc<Bucket>, Layer) {
    let home = tempfile::tempdir().unwrap();
    let id = LayerId::new();
    let path = home.path().join("upload");
    let mut pages = PageSet::default();
    pages.add_run(Page(0), PIECES * PAGES_PER_PIECE - 256);
    let number = |first: Page, bytes: &mut [u8]| {
        for (page, bytes) in (first.0..).zip(bytes.chunks_mut(PAGE_SIZE)) {
            bytes.copy_from_slice(&contents(Page(page)));
        }
        Ok(())
    };
    LayerFile::write(&path, id, &pages, false, number).unwrap();
    let file = LayerFile::open(&path, id).unwrap();
    let bucket = Arc::new(Bucket {
        object: Object { upload: 1, len: file.len, head: file.head_len },
        bytes: fs::read(&path).unwrap(),
        frame_requests: 0.into(),
        piece_requests: 0.into(),
        refuses_pieces: false.into(),
        gate: RwLock::default(),
    });
    let store = Store::open(&home.path().join("store"), &home.path().join("scratch")).unwrap();
    store.set_remote(bucket.clone());
    (home, bucket, Layer::stored(store.layers(), id))
}

fn contents(page: Page) -> Vec<u8> {
    page.0.to_le_bytes().repeat(PAGE_SIZE / 4)
}

/// Does as the pager does for one page in each of these pieces, and checks what arrives.
fn miss(layer: &Layer, pieces: Range<usize>) {
    for piece in pieces {
        let page = Page((piece * PAGES_PER_PIECE + 100).try_into().unwrap());
        layer.note_miss(page).unwrap();
        assert_eq!(layer.fetch_faulted(page).unwrap(), 1);
        let mut bytes = vec![0; PAGE_SIZE];
        layer.read(page, &mut bytes).unwrap();
        assert_eq!(bytes, contents(page));
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

/// The requests for pieces so far, once no more are coming.
fn settled_pieces(bucket: &Bucket, file: &LayerFile) -> usize {
    wait_until(|| file.ahead.0.lock().threads == 0);
    bucket.piece_requests.load(Ordering::SeqCst)
}

#[test]
fn reading_begins_after_some_misses_lasts_only_while_they_do_and_fills_no_ram() {
    let _turn = TURN.lock();
    let (_home, bucket, layer) = remote_layer();
    let file = layer.file().unwrap();
    miss(&layer, 0..7);
    assert_eq!(settled_pieces(&bucket, &file), 0);
    miss(&layer, 7..8);
    assert_eq!(settled_pieces(&bucket, &file), PIECES_PER_MISS);
    miss(&layer, 8..9);
    assert_eq!(settled_pieces(&bucket, &file), PIECES);

    let frame_requests = bucket.frame_requests.load(Ordering::SeqCst);
    miss(&layer, 9..PIECES);
    assert_eq!(bucket.frame_requests.load(Ordering::SeqCst), frame_requests);
    assert_eq!(settled_pieces(&bucket, &file), PIECES);
    assert_eq!(layer.ram().unwrap().resident_pages(), PIECES as u64);
}

#[test]
fn after_a_failure_pages_come_on_demand_and_reading_begins_again() {
    let _turn = TURN.lock();
    let (_home, bucket, layer) = remote_layer();
    let file = layer.file().unwrap();
    bucket.refuses_pieces.store(true, Ordering::SeqCst);
    miss(&layer, 0..8);
    let refused = settled_pieces(&bucket, &file);
    assert!((1..=BUCKET.threads).contains(&refused), "{refused}");
    miss(&layer, 8..15);
    assert_eq!(settled_pieces(&bucket, &file), refused);

    bucket.refuses_pieces.store(false, Ordering::SeqCst);
    miss(&layer, 15..16);
    assert_eq!(settled_pieces(&bucket, &file), refused + PIECES_PER_MISS);
}

#[test]
fn requests_that_hang_hold_up_neither_a_guest_nor_the_end_of_the_layer() {
    let _turn = TURN.lock();
    let (_home, bucket, layer) = remote_layer();
    let file = layer.file().unwrap();
    let table = layer.0.table.clone();
    let closed = bucket.gate.write();
    miss(&layer, 0..20);
    wait_until(|| bucket.piece_requests.load(Ordering::SeqCst) == BUCKET.threads);
    drop(layer);
    assert!(table.live.lock().live().is_empty());
    drop(closed);
    assert_eq!(settled_pieces(&bucket, &file), BUCKET.threads);
}
