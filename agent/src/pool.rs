//! Parked threads, so that a request seldom pays for a new one.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use parking_lot::Mutex;

use crate::answer::{Context, Result};

type Job = Box<dyn FnOnce() + Send>;

/// A command takes three: its connection's two directions and its output.
const WARM: usize = 3;
const MAX_PARKED: usize = 8;

/// A stack: the thread that ran last has the pages most likely to be resident.
static PARKED: Mutex<Vec<SyncSender<Job>>> = Mutex::new(Vec::new());

pub fn warm() -> Result<()> {
    (0..WARM).try_for_each(|_| spawn(Box::new(|| {})))
}

/// Runs `job` at once, on a new thread if none is parked.
pub fn run(job: impl FnOnce() + Send + 'static) -> Result<()> {
    let parked = PARKED.lock().pop();
    match parked {
        Some(thread) => thread.send(Box::new(job)).or_else(|unsent| spawn(unsent.0)),
        None => spawn(Box::new(job)),
    }
}

fn spawn(first: Job) -> Result<()> {
    let work = move || {
        let (sender, jobs) = sync_channel(1);
        for job in std::iter::once(first).chain(jobs) {
            job();
            let mut parked = PARKED.lock();
            if parked.len() == MAX_PARKED {
                return;
            }
            parked.push(sender.clone());
        }
    };
    // Smaller than a huge page, so that a stack only ever costs what it uses.
    thread::Builder::new().stack_size(512 << 10).spawn(work).map(drop).context("cannot start a thread")
}
