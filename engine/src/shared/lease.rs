//! One lease for each daemon, and the fence that stops its guests when it cannot renew it.
//!
//! Others judge a lease by the store's clock alone, and its holder by its own stopwatch, so no two clocks need agree.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use forkling_bucket::Bucket;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use crate::engine::Core;
use crate::sandbox::Sandbox;
use crate::{Error, Result, Traffic};

const FOLDER: &str = "daemons";

/// Unlike `Instant`, this goes on while the machine is suspended.
pub(super) fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

pub(super) struct Lease {
    bucket: Arc<Bucket>,
    daemon: String,
    pub length: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Goes up whenever the lease has lapsed. It is never 0.
    term: u64,
    valid_until: Duration,
    /// When each daemon last renewed its lease.
    renewals: HashMap<String, SystemTime>,
    failure: Option<Error>,
}

impl Lease {
    pub fn new(bucket: Arc<Bucket>, daemon: String, length: Duration) -> Self {
        Self { bucket, daemon, length, state: Mutex::default() }
    }

    fn key(&self) -> String {
        format!("{FOLDER}/{}", self.daemon)
    }

    /// Also looks at the others' leases. Returns the store's time.
    pub fn renew(&self) -> Result<SystemTime> {
        let began = uptime();
        let listed = self.bucket.put(&self.key(), super::random_name().into()).and_then(|_| {
            let mut state = self.state.lock();
            state.term += u64::from(uptime() >= state.valid_until);
            // The last third is for stopping the guests.
            state.valid_until = state.valid_until.max(began + self.length * 2 / 3);
            drop(state);
            self.bucket.list(FOLDER)
        });
        let found = listed.map_err(Error::from).and_then(|listed| {
            let renewals: HashMap<_, _> =
                listed.into_iter().map(|lease| (lease.name, lease.written_at)).collect();
            let unlisted =
                || Error::failed(format!("the store does not list {}", self.bucket.url(&self.key())));
            Ok((*renewals.get(&self.daemon).ok_or_else(unlisted)?, renewals))
        });
        let mut state = self.state.lock();
        match (std::mem::replace(&mut state.failure, found.as_ref().err().cloned()), &found) {
            (None, Err(error)) if state.term > 0 => {
                tracing::warn!("cannot renew this daemon's lease: {error}")
            }
            (Some(_), Ok(_)) => tracing::info!("the store answers again"),
            _ => {}
        }
        let (now, mut renewals) = found?;
        // Two renewals may overtake each other, and the older look must not make a daemon seem dead.
        if state.renewals.get(&self.daemon).is_some_and(|latest| *latest >= now) {
            for (daemon, time) in state.renewals.drain() {
                let latest = renewals.entry(daemon).or_insert(time);
                *latest = time.max(*latest);
            }
        }
        state.renewals = renewals;
        Ok(now)
    }

    /// The present term, unless the lease has lapsed.
    pub fn term(&self) -> Option<u64> {
        let state = self.state.lock();
        (uptime() < state.valid_until).then_some(state.term)
    }

    pub fn trouble(&self) -> Option<Error> {
        let failure = self.state.lock().failure.clone();
        failure.or_else(|| self.term().is_none().then(|| Error::failed("the store has not answered in time")))
    }

    /// As of the last renewal.
    pub fn is_alive(&self, daemon: &str) -> bool {
        let state = self.state.lock();
        let times = state.renewals.get(daemon).zip(state.renewals.get(&self.daemon));
        times.is_some_and(|(renewed, now)| *renewed + self.length > *now)
    }

    pub fn give_up(&self) -> Result<()> {
        self.state.lock().valid_until = Duration::ZERO;
        Ok(self.bucket.delete(&self.key())?)
    }
}

impl Core {
    /// Comes before any guest starts, and returns the term in which it may run. Without a store that is 0, and endless.
    pub(crate) fn admit(&self) -> Result<u64> {
        let Some(shared) = &self.shared else { return Ok(0) };
        shared.lease.term().is_none().then(|| shared.lease.renew()).transpose()?;
        self.hold(shared)?;
        shared.lease.term().ok_or_else(|| Error::failed("the store is too slow to hold a lease on"))
    }

    /// Whether another daemon may have taken the sandbox since it started here.
    pub(crate) fn is_fenced(&self, sandbox: &Sandbox) -> bool {
        self.shared.as_ref().is_some_and(|shared| {
            shared.lease.term() != Some(sandbox.term.load(Ordering::Relaxed)) && sandbox.is_running()
        })
    }

    pub(crate) fn check_fence(&self, sandbox: &Sandbox) -> Result<()> {
        if !self.is_fenced(sandbox) {
            return Ok(());
        }
        let label = sandbox.status().record.label().to_owned();
        Err(Error::conflict(format!(
            "sandbox {label} is being paused, because {}",
            crate::lifecycle::CUT_OFF
        )))
    }

    /// A pause can take long, or fail, so first the guests are cut off from the network.
    pub(super) fn fence(self: &Arc<Self>) {
        let all = self.sandboxes.read().all();
        for sandbox in all.into_iter().filter(|sandbox| self.is_fenced(sandbox)) {
            let Some(guest) = sandbox.status().guest else { continue };
            let closed = Traffic { deny_out: vec![Traffic::EVERYWHERE.to_owned()], ..Traffic::default() };
            guest.link.narrow(closed.narrowing().expect("it is a range"));
            self.pause_in_background(&sandbox, guest);
        }
    }
}
