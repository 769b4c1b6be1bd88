//! What follows every boot and restore: the clock, the kernel's randomness and the identity.
//!
//! This is on the path of every resume and fork, so nothing here waits for the disk.

use std::fs::File;
use std::time::{Duration, Instant};

use forkling_protocol::{Identity, Start};
use parking_lot::Mutex;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::answer::{Context, Result};
use crate::{etc, sys};

const MAX_HOSTNAME: usize = 64;

/// How long a new identity stays in the cache. Left to the kernel, it would reach the disk after half a minute,
/// and cost a quiet sandbox a second recovery point.
const SYNC_DELAY: Duration = Duration::from_secs(2);

pub struct Machine {
    random: File,
    identity: Mutex<Option<Identity>>,
    sync_at: Mutex<Option<Instant>>,
}

impl Machine {
    pub fn new() -> Result<Self> {
        let random = File::open("/dev/urandom").context("cannot open /dev/urandom")?;
        let machine = Self { random, identity: Mutex::default(), sync_at: Mutex::default() };
        machine.repair_etc();
        Ok(machine)
    }

    /// Returns whether the guest had another identity until now, and so is a copy.
    pub fn start(&self, start: &Start) -> Result<bool> {
        let seconds = start.unix_nanos / 1_000_000_000;
        let nanos = start.unix_nanos % 1_000_000_000;
        let now = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: nanos.cast_signed() };
        clock_settime(ClockId::Realtime, now).context("cannot set the clock")?;
        sys::reseed(&self.random, start.seed).context("cannot reseed the kernel")?;
        let Some(mut identity) = start.identity.clone() else { return Ok(false) };

        identity.hostname.truncate(identity.hostname.floor_char_boundary(MAX_HOSTNAME));
        rustix::system::sethostname(identity.hostname.as_bytes()).context("cannot set the host name")?;
        let old = self.identity.lock().replace(identity.clone());
        let is_copy = old.is_some();
        let old_hostname = old.map_or_else(etc::stored_hostname, |old| old.hostname);
        warn(etc::write_identity(&identity, &old_hostname));
        *self.sync_at.lock() = Some(Instant::now() + SYNC_DELAY);
        Ok(is_copy)
    }

    pub fn identity(&self) -> Option<Identity> {
        self.identity.lock().clone()
    }

    /// Puts the agent's lines back after a boot, or after an image's files have replaced them.
    pub fn repair_etc(&self) {
        warn(etc::prepare());
        if let Some(identity) = self.identity() {
            warn(etc::write_identity(&identity, &identity.hostname));
        }
    }

    /// How long it is until [`Self::take_due_sync`] gives true, if it is going to.
    pub fn time_to_sync(&self) -> Option<Duration> {
        self.sync_at.lock().map(|time| time.saturating_duration_since(Instant::now()))
    }

    /// Whether the caller is now to run [`etc::sync`].
    pub fn take_due_sync(&self) -> bool {
        self.sync_at.lock().take_if(|time| *time <= Instant::now()).is_some()
    }
}

/// A guest whose disk is full or read-only can still be forked.
fn warn(written: std::io::Result<()>) {
    if let Err(error) = written {
        eprintln!("forkling-agent warns: cannot write its lines in /etc: {error}");
    }
}
