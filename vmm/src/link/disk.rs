//! The guest's disk lives in the daemon. The worker's block device reaches it over a socket, and so needs
//! no file of its own.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use forkling_devices::MAX_DISK_TRANSFER;
use forkling_snapshot::Disk;
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::error::{Doing, Result, other};

const READ: u64 = 0;
const WRITE: u64 = 1;
const ZERO: u64 = 2;

/// A request is an operation, an offset and a length, then a write's data. The answer is a read's data, or
/// one byte. There is no answer for failure: a guest that saw an I/O error would lose data, so the daemon
/// ends the worker instead.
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
}

/// Answers requests until the worker goes away.
pub(crate) fn serve_disk(mut socket: &UnixStream, disk: &Mutex<Disk>) -> Result<()> {
    let (mut request, mut data) = ([0_u64; 3], Vec::new());
    while socket.read_exact(request.as_mut_bytes()).is_ok() {
        let [operation, offset, len] = request;
        let transfer = usize::try_from(len).ok().filter(|len| *len <= MAX_DISK_TRANSFER);
        let answer = match (operation, transfer) {
            (READ, Some(len)) => {
                data.resize(len, 0);
                disk.lock().read(offset, &mut data)?;
                data.as_slice()
            }
            (WRITE, Some(len)) => {
                data.resize(len, 0);
                if socket.read_exact(&mut data).is_err() {
                    break;
                }
                disk.lock().write(offset, &data)?;
                &[0]
            }
            (ZERO, _) => {
                disk.lock().zero(offset, len)?;
                &[0]
            }
            _ => return Err(other(format!("{request:?} is no request"))).doing("serve a guest's disk"),
        };
        if socket.write_all(answer).is_err() {
            break;
        }
    }
    Ok(())
}
