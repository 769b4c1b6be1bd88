//! The guest's disk lives in the daemon. The worker's block device reaches it over a socket, and so needs
//! no file of its own.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use forkling_devices::MAX_DISK_TRANSFER;
use forkling_snapshot::{Disk, Image, ReadRetry, Store};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::IntoBytes;

use crate::error::{Doing, Result, other};

const READ: u64 = 0;
const WRITE: u64 = 1;
const ZERO: u64 = 2;
const FLUSH: u64 = 3;

const DONE: u8 = 0;
const NOT_YET: u8 = 1;

/// A request is an operation, an offset and a length, then a write's data. The answer is a read's data, or
/// one byte. There is no answer for failure: a guest that saw an I/O error would lose data. So a write
/// waits until the host takes it, a flush is tried again, and a read of a damaged layer ends the worker.
pub(crate) struct RemoteDisk(pub UnixStream);

impl RemoteDisk {
    fn call(&mut self, request: [u64; 3], data: &[u8], answer: &mut [u8]) -> io::Result<()> {
        self.0.write_all(request.as_bytes())?;
        self.0.write_all(data)?;
        self.0.read_exact(answer)
    }
}

impl forkling_devices::Disk for RemoteDisk {
    fn read(&mut self, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.call([READ, offset, data.len() as u64], &[], data)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.call([WRITE, offset, data.len() as u64], data, &mut [0])
    }

    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.call([ZERO, offset, len], &[], &mut [0])
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut answer = [NOT_YET];
        self.call([FLUSH, 0, 0], &[], &mut answer)?;
        if answer == [DONE] { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }
}

/// Makes a guest's disk durable.
pub trait Flusher: Send + Sync {
    /// Returns whether all that `disk` holds would now survive a power cut. If not, the guest waits, and this is
    /// called again.
    fn flush(&self, disk: &mut Disk) -> bool;
}

/// How often a disk that the host refuses to write is tried again.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// What a worker may write beyond the limit to finish its round. A round is far less, unless it has been taken over.
const MAX_UNBLOCKED: usize = 256 << 20;

/// The daemon's end.
pub(crate) struct DiskServer {
    store: Store,
    disk: Mutex<Disk>,
    /// The bytes that may be written although the disk is backed up.
    allowance: AtomicUsize,
    /// Locked after `disk`. Without one, as for a guest that nobody knows yet, a flush is only noted.
    flusher: Mutex<Option<Arc<dyn Flusher>>>,
    owes_flush: AtomicBool,
    /// As last counted, for while the disk is locked.
    written_bytes: AtomicU64,
    pub retry: ReadRetry,
}

impl DiskServer {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            disk: Disk::new(store, Image::zeros(0)).into(),
            allowance: 0.into(),
            flusher: Mutex::default(),
            owes_flush: false.into(),
            written_bytes: 0.into(),
            retry: ReadRetry::default(),
        }
    }

    /// Begins another run of a guest.
    pub fn insert(&self, image: Image) {
        let mut disk = self.disk.lock();
        *disk = Disk::new(&self.store, image);
        *self.flusher.lock() = None;
        self.owes_flush.store(false, Ordering::Relaxed);
    }

    pub fn adopt(&self, image: &Image) {
        self.disk.lock().adopt(image);
    }

    /// Also carries out the flushes that were only noted.
    pub fn set_flusher(&self, flusher: Arc<dyn Flusher>) {
        *self.flusher.lock() = Some(flusher);
        if self.owes_flush.swap(false, Ordering::Relaxed) {
            self.flush();
        }
    }

    pub fn flush(&self) -> bool {
        let mut disk = self.disk.lock();
        let slot = self.flusher.lock();
        self.owes_flush.store(slot.is_none(), Ordering::Relaxed);
        let flusher = slot.clone();
        drop(slot);
        flusher.is_none_or(|flusher| flusher.flush(&mut disk))
    }

    pub fn written_bytes(&self) -> u64 {
        if let Some(disk) = self.disk.try_lock() {
            self.written_bytes.store(disk.written_bytes(), Ordering::Relaxed);
        }
        self.written_bytes.load(Ordering::Relaxed)
    }

    pub fn is_flushed(&self) -> bool {
        self.disk.lock().is_flushed()
    }

    pub fn seal(&self) -> Image {
        self.disk.lock().seal()
    }

    /// A worker that waits for its disk hears no request, so during `call` its writes do not wait.
    pub fn unblocked<T>(&self, call: impl FnOnce() -> T) -> T {
        self.allowance.store(MAX_UNBLOCKED, Ordering::Relaxed);
        let result = call();
        self.allowance.store(0, Ordering::Relaxed);
        result
    }

    /// Returns false if the worker went away first.
    fn wait_for_room(&self, socket: &UnixStream, len: usize) -> bool {
        let spend = || {
            self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(len))
        };
        while spend().is_err() && self.disk.lock().is_backed_up() {
            if poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&RETRY)) == Ok(1) {
                return false;
            }
        }
        true
    }

    /// Answers requests until the worker goes away.
    pub fn serve(&self, mut socket: &UnixStream) -> Result<()> {
        let mut request = [0_u64; 3];
        let mut data = Vec::new();
        while socket.read_exact(request.as_mut_bytes()).is_ok() {
            let [operation, offset, len] = request;
            let transfer = usize::try_from(len).ok().filter(|len| *len <= MAX_DISK_TRANSFER);
            let answer = match (operation, transfer) {
                (READ, Some(len)) => {
                    data.resize(len, 0);
                    let read = || self.disk.lock().read(offset, &mut data);
                    self.retry.run(socket.as_fd(), PollFlags::RDHUP, read)?;
                    data.as_slice()
                }
                (WRITE, Some(len)) => {
                    data.resize(len, 0);
                    if socket.read_exact(&mut data).is_err() || !self.wait_for_room(socket, len) {
                        break;
                    }
                    self.disk.lock().write(offset, &data)?;
                    &[DONE]
                }
                (ZERO, _) => {
                    self.disk.lock().zero(offset, len)?;
                    &[DONE]
                }
                (FLUSH, _) if self.flush() => &[DONE],
                (FLUSH, _) => {
                    if poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&RETRY)) == Ok(1) {
                        break;
                    }
                    &[NOT_YET]
                }
                _ => return Err(other(format!("{request:?} is no request"))).doing("serve a guest's disk"),
            };
            if socket.write_all(answer).is_err() {
                break;
            }
        }
        Ok(())
    }
}
