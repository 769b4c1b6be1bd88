//! The writes that a guest has flushed since its disk was last stored whole, in one append-only file.
//!
//! A flush appends one record and syncs once. A record that a power cut has torn fails its checksum and ends the
//! log. The guest was never told that it was durable. `docs/formats.md` has the format.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::checkpoint::Checkpoint;
use crate::disk::Disk;
use crate::durable;
use crate::error::{Doing, Error, Result};
use crate::failpoint::failpoint;
use crate::header::{Format, read_at};
use crate::id::CheckpointId;
use crate::image::Image;
use crate::page::{PAGE_SIZE, Page, PageSet};
use crate::store::Store;

const FORMAT: Format = Format { name: "disk log", magic: *b"FORKDLOG", versions: 2..=2 };

/// The header has a block to itself, and so has each record's start, so that no append rewrites synced bytes.
const FIRST_RECORD: u64 = PAGE_SIZE as u64;
/// A larger flush is stored as a layer, which spares writing it twice.
const MAX_RECORD: usize = 4 << 20;
/// Bounds the time to replay.
const MAX_LOG: u64 = 256 << 20;
/// Bounds the space that overwritten pages take. Until then a new base would only write the log's pages again.
const MAX_STALE: u64 = 32 << 20;
/// A record's pages pass through a buffer of this size, which stays in the processor's cache.
const BUFFER: usize = 64 << 10;
/// The file grows by zeros in steps of this size. A sync within them has no metadata to commit.
const STEP: u64 = 256 << 10;

/// Opens a record. Its runs follow, and from the next block on its pages.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RecordHeader {
    /// Of the rest of the record.
    checksum: U32,
    /// The whole record's.
    len: U32,
    data_runs: U32,
    zero_runs: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Run {
    first: U32,
    count: U32,
}

impl Run {
    fn offset(&self) -> u64 {
        Page(self.first.get()).offset()
    }

    fn len(&self) -> usize {
        self.count.get() as usize * PAGE_SIZE
    }
}

fn runs_of(pages: &PageSet) -> Vec<Run> {
    pages.runs().map(|run| Run { first: run.start.into(), count: (run.end - run.start).into() }).collect()
}

/// Starts a record's checksum, so that a whole record in the wrong file or the wrong place fails it.
fn checksum_at(base: CheckpointId, offset: u64) -> crc32fast::Hasher {
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&base.0);
    checksum.update(&offset.to_le_bytes());
    checksum
}

fn to_u32_field(number: usize) -> U32 {
    u32::try_from(number).expect("a record is small").into()
}

/// A log that is being written. After a failure it must not be written again, since the kernel may have dropped
/// pages that it could not sync.
pub struct DiskLog {
    file: File,
    path: PathBuf,
    base: CheckpointId,
    len: u64,
    allocated: u64,
    /// The pages whose latest contents are in the log.
    live: PageSet,
}

impl DiskLog {
    /// Makes an empty log, durably, for the writes that follow the disk of the checkpoint `base`.
    pub fn create(path: &Path, base: CheckpointId) -> Result<Self> {
        let mut options = File::options();
        options.write(true).create_new(true).mode(0o600);
        let file = failpoint("create a file").and_then(|()| options.open(path)).on_file("create", path)?;
        FORMAT.write(&file, path, base.0, &[])?;
        failpoint("sync a file").and_then(|()| file.sync_data()).on_file("sync", path)?;
        durable::sync_folder(path.parent().unwrap_or(path))?;
        let live = PageSet::default();
        Ok(Self { file, path: path.to_owned(), base, len: FIRST_RECORD, allocated: FIRST_RECORD, live })
    }

    /// Where the last record ends.
    pub fn end(&self) -> u64 {
        self.len
    }

    /// Makes what `disk` has not flushed durable. Returns false, with nothing written, if that is too much for the
    /// log, which then must not be written again.
    pub fn append(&mut self, disk: &Disk) -> Result<bool> {
        let (data, zeros) = disk.unflushed();
        let data_runs = runs_of(&data);
        let zero_runs = runs_of(&zeros);
        let runs = [data_runs.as_bytes(), zero_runs.as_bytes()].concat();
        let pages_start = (size_of::<RecordHeader>() + runs.len()).next_multiple_of(PAGE_SIZE);
        let len = pages_start + data.count() * PAGE_SIZE;
        let end = self.len + len as u64;
        self.live.extend(&data);
        zeros.windows().for_each(|(window, pages)| self.live.remove(window, pages));
        let stale = end - (self.live.count() * PAGE_SIZE) as u64;
        if len > MAX_RECORD || end > MAX_LOG || stale > MAX_STALE {
            return Ok(false);
        }

        let header = RecordHeader {
            checksum: 0.into(),
            len: to_u32_field(len),
            data_runs: to_u32_field(data_runs.len()),
            zero_runs: to_u32_field(zero_runs.len()),
        };
        let mut start = [header.as_bytes(), &runs].concat();
        start.resize(pages_start, 0);
        let mut checksum = checksum_at(self.base, self.len);
        checksum.update(&start[size_of::<U32>()..]);
        failpoint("write a file").on_file("write", &self.path)?;
        let mut buffer = vec![0; BUFFER.min(len)];
        let mut place = self.len + pages_start as u64;
        for run in &data_runs {
            for done in (0..run.len()).step_by(BUFFER) {
                let piece = &mut buffer[..BUFFER.min(run.len() - done)];
                disk.read(run.offset() + done as u64, piece)?;
                checksum.update(piece);
                self.write(piece, place)?;
                place += piece.len() as u64;
            }
        }
        start[..size_of::<U32>()].copy_from_slice(&checksum.finalize().to_le_bytes());
        self.write(&start, self.len)?;
        // A large record would use them up at once.
        if end > self.allocated && (len as u64) < STEP {
            self.allocated = end.next_multiple_of(STEP);
            self.write(&vec![0; usize::try_from(self.allocated - end).expect("a step is small")], end)?;
        }
        failpoint("sync a file").and_then(|()| self.file.sync_data()).on_file("sync", &self.path)?;
        self.len = end;
        Ok(true)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).on_file("write", &self.path)
    }

    /// The disk of `base` with the log's writes, or with those before `end` alone.
    pub fn replay(store: &Store, path: &Path, base: &Checkpoint, end: Option<u64>) -> Result<Image> {
        let file = File::open(path).on_file("open", path)?;
        FORMAT.decode(&FORMAT.read(&file, path, base.id.0)?, path, base.id.0)?;
        let log_len = file.metadata().on_file("read", path)?.len().min(MAX_LOG);
        let record_at = |offset: u64| -> Result<Option<Vec<u8>>> {
            let mut header = RecordHeader::new_zeroed();
            if offset + PAGE_SIZE as u64 <= log_len {
                read_at(&file, path, header.as_mut_bytes(), offset)?;
            }
            let len = header.len.get() as usize;
            if !(PAGE_SIZE..=MAX_RECORD).contains(&len)
                || !len.is_multiple_of(PAGE_SIZE)
                || offset + len as u64 > log_len
            {
                return Ok(None);
            }
            let mut record = vec![0; len];
            read_at(&file, path, &mut record, offset)?;
            let mut checksum = checksum_at(base.id, offset);
            checksum.update(&record[size_of::<U32>()..]);
            Ok((checksum.finalize() == header.checksum.get()).then_some(record))
        };

        let mut disk = Disk::new(store, base.disk.clone());
        let mut offset = FIRST_RECORD;
        while end.is_none_or(|end| offset < end) {
            let Some(record) = record_at(offset)? else {
                // Only the last record can be torn.
                let mut later = (offset..log_len).step_by(PAGE_SIZE);
                let is_followed = later.find_map(|later| record_at(later).transpose()).transpose()?.is_some();
                if is_followed || end.is_some() {
                    let reason = format!("its record at {offset} does not match its checksum");
                    return Err(Error::damaged(path, reason));
                }
                break;
            };
            apply(&record, &mut disk)
                .unwrap_or_else(|| Err(Error::damaged(path, "a record makes no sense")))?;
            offset += record.len() as u64;
        }
        Ok(disk.seal())
    }
}

/// Gives nothing if the record's counts do not fit its length.
fn apply(record: &[u8], disk: &mut Disk) -> Option<Result<()>> {
    let (header, rest) = RecordHeader::ref_from_prefix(record).ok()?;
    let (data_runs, rest) =
        <[Run]>::ref_from_prefix_with_elems(rest, header.data_runs.get() as usize).ok()?;
    let (zero_runs, rest) =
        <[Run]>::ref_from_prefix_with_elems(rest, header.zero_runs.get() as usize).ok()?;
    let mut pages = record.get((record.len() - rest.len()).next_multiple_of(PAGE_SIZE)..)?;
    for run in data_runs {
        if let Err(error) = disk.write(run.offset(), pages.split_off(..run.len())?) {
            return Some(Err(error));
        }
    }
    Some(zero_runs.iter().try_for_each(|run| disk.zero(run.offset(), run.len() as u64)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PAGES: usize = 1024;

    fn contents(store: &Store, image: Image) -> Vec<u8> {
        let mut bytes = vec![0; PAGES * PAGE_SIZE];
        Disk::new(store, image).read(0, &mut bytes).unwrap();
        bytes.into_iter().step_by(PAGE_SIZE).collect()
    }

    #[test]
    fn a_log_is_full_sooner_when_its_pages_are_overwritten() {
        const MIB: u64 = 1 << 20;
        let accepted = |stride: u64| {
            let folder = tempfile::tempdir().unwrap();
            let store = Store::open(folder.path(), folder.path()).unwrap();
            let mut disk = Disk::new(&store, Image::zeros(64 * MIB));
            let base = store.checkpoint(Image::zeros(0), disk.seal(), Vec::new());
            let mut log = DiskLog::create(&folder.path().join("log"), base.id()).unwrap();
            let flush = |number: &u64| {
                disk.mark_flushed();
                disk.write(number * stride, &vec![1; 1 << 20]).unwrap();
                log.append(&disk).unwrap()
            };
            (0..40).take_while(flush).count()
        };
        assert_eq!((accepted(0), accepted(MIB)), (32, 40));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each flush has some writes. A byte of 0 stands for a discard.
        #[test]
        fn a_log_gives_each_flushed_state_and_tells_a_torn_end_from_damage(
            flushes in prop::collection::vec(prop::collection::vec((0..PAGES - 40, 1..40usize, 0..4u8), 1..6), 2..6),
            spot in any::<prop::sample::Index>(),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let (store, path) = (Store::open(folder.path(), folder.path()).unwrap(), folder.path().join("log"));
            let mut disk = Disk::new(&store, Image::zeros((PAGES * PAGE_SIZE) as u64));
            disk.write(0, &vec![9; 600 * PAGE_SIZE]).unwrap();
            let base = store.checkpoint(Image::zeros(0), disk.seal(), Vec::new());
            disk.mark_flushed();
            let mut log = DiskLog::create(&path, base.id()).unwrap();
            let mut states = vec![(log.end(), contents(&store, base.disk.clone()))];
            for writes in flushes {
                let mut model = states.last().unwrap().1.clone();
                for (first, count, byte) in writes {
                    match byte {
                        0 => disk.zero((first * PAGE_SIZE) as u64, (count * PAGE_SIZE) as u64).unwrap(),
                        _ => disk.write((first * PAGE_SIZE) as u64, &vec![byte; count * PAGE_SIZE]).unwrap(),
                    }
                    model[first..first + count].fill(byte);
                    if byte == 3 {
                        disk.seal();
                    }
                }
                assert!(log.append(&disk).unwrap());
                disk.mark_flushed();
                states.push((log.end(), model));
            }
            let replayed = |end| DiskLog::replay(&store, &path, &base, end).map(|image| contents(&store, image));
            for (end, model) in &states {
                assert_eq!(&replayed(Some(*end)).unwrap(), model);
            }
            assert_eq!(replayed(None).unwrap(), states.last().unwrap().1);

            let flip_between = |start: u64, end: u64| {
                let mut bytes = std::fs::read(&path).unwrap();
                let record = &mut bytes[usize::try_from(start).unwrap()..usize::try_from(end).unwrap()];
                record[spot.index(record.len())] ^= 1;
                std::fs::write(&path, bytes).unwrap();
            };
            flip_between(states[0].0, states[1].0);
            assert!(matches!(replayed(None), Err(Error::Damaged { .. })));
            flip_between(states[0].0, states[1].0);
            let [.., (start, before), (end, _)] = &states[..] else { unreachable!() };
            flip_between(*start, *end);
            assert_eq!(&replayed(None).unwrap(), before);
        }
    }
}
