//! One lease for each daemon, which decides when another may take its sandboxes over.
//!
//! Guests run on without it, since the conditional write of a record keeps a former owner from overwriting anything.
//! Others judge a lease by the store's clock alone, and its holder by its own stopwatch, so no two clocks need agree.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use forkling_bucket::{Bucket, Listed};
use parking_lot::Mutex;

use super::entry::FEED_VERSION;
use crate::util::{random_name, unix_ms, uptime};
use crate::{Error, Result};

pub(super) const FOLDER: &str = "daemons";
/// More than can stall at once before the first of them times out, at the default lease.
const MAX_RENEWALS: usize = 12;
/// The length of a lease of format 1.
const UNVERSIONED: u64 = 16;
/// A slower renewal says too little about the store's time.
const QUICK: Duration = Duration::from_secs(2);

/// Orders daemons for a subject, alike on every daemon. One that comes or goes changes few subjects' first.
pub(crate) fn rank(daemon: &str, subject: &str) -> [u8; 32] {
    blake3::hash(format!("{daemon}/{subject}").as_bytes()).into()
}

pub(crate) struct Lease {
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
    /// When the latest renewal to succeed began.
    succeeded_at: Duration,
    under_way: usize,
    /// The term in which the records were last read after a lapse.
    checked_term: u64,
    /// When the present term began.
    term_began: Duration,
    /// A time of the store's, and this machine's uptime just after it.
    clock: Option<(SystemTime, Duration)>,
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
        let mut written = began;
        let listed = self
            .bucket
            .put_transient(&self.key(), format!("{FEED_VERSION} {}", random_name()).into())
            .and_then(|_| {
                written = uptime();
                let mut state = self.state.lock();
                if written >= state.valid_until {
                    state.term += 1;
                    state.term_began = written;
                }
                // The last third allows for requests that are under way.
                state.valid_until = state.valid_until.max(began + self.length * 2 / 3);
                drop(state);
                self.bucket.list_quickly(FOLDER)
            });
        let found = listed.map_err(Error::from).and_then(|listed| {
            let renewals: HashMap<_, _> =
                listed.into_iter().map(|lease| (lease.name, lease.written_at)).collect();
            let unlisted = || failed!("the store does not list {}", self.bucket.url(&self.key()));
            Ok((*renewals.get(&self.daemon).ok_or_else(unlisted)?, renewals))
        });
        let mut state = self.state.lock();
        match &found {
            Ok(_) => state.succeeded_at = state.succeeded_at.max(began),
            // A request that stalled says nothing once a later one has been answered.
            Err(error) if began < state.succeeded_at => return Err(error.clone()),
            Err(_) => {}
        }
        match (std::mem::replace(&mut state.failure, found.as_ref().err().cloned()), &found) {
            (None, Err(error)) if state.term > 0 => {
                tracing::warn!("cannot renew this daemon's lease: {error}")
            }
            (Some(_), Ok(_)) => tracing::info!("the store answers again"),
            _ => {}
        }
        let (now, mut renewals) = found?;
        if state.clock.is_none() || uptime() - began < QUICK {
            state.clock = Some((now, written));
        }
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

    /// Begins a renewal, whether or not earlier ones have been answered. `then` hears whether it succeeded.
    pub fn renew_in_background(self: &Arc<Self>, then: impl FnOnce(bool) + Send + 'static) {
        let mut state = self.state.lock();
        if state.under_way >= MAX_RENEWALS {
            return;
        }
        let lease = self.clone();
        let renew = move || {
            // It logs why it failed.
            let is_renewed = lease.renew().is_ok();
            lease.state.lock().under_way -= 1;
            then(is_renewed);
        };
        if thread::Builder::new().name("lease".into()).spawn(renew).is_ok() {
            state.under_way += 1;
        }
    }

    /// Whether the lease has lapsed since the records were last read, so that others may have taken sandboxes.
    pub fn has_unchecked_lapse(&self) -> bool {
        let state = self.state.lock();
        state.term > state.checked_term.max(1)
    }

    pub fn note_checked(&self, term: u64) {
        self.state.lock().checked_term = term;
    }

    /// Whether the bucket answered when it was last asked.
    pub fn is_in_touch(&self) -> bool {
        self.trouble().is_none()
    }

    /// The present term, unless the lease has lapsed.
    pub fn term(&self) -> Option<u64> {
        let state = self.state.lock();
        (uptime() < state.valid_until).then_some(state.term)
    }

    pub fn trouble(&self) -> Option<Error> {
        let failure = self.state.lock().failure.clone();
        failure.or_else(|| self.term().is_none().then(|| failed!("the store has not answered in time")))
    }

    /// As of the last renewal.
    pub fn is_alive(&self, daemon: &str) -> bool {
        let state = self.state.lock();
        let times = state.renewals.get(daemon).zip(state.renewals.get(&self.daemon));
        times.is_some_and(|(renewed, now)| *renewed + self.length > *now)
    }

    /// The store's time, to within a few seconds.
    pub fn store_ms(&self) -> u64 {
        self.state.lock().clock.map_or(0, |(time, then)| unix_ms(time + uptime().saturating_sub(then)))
    }

    /// Whether the store has answered for a whole lease, so that any other daemon that lives has had the time to renew.
    pub fn is_settled(&self) -> bool {
        self.is_in_touch() && uptime() - self.state.lock().term_began >= self.length
    }

    /// The daemons whose leases last, this one included.
    pub fn living(&self) -> Vec<String> {
        let all = Vec::from_iter(self.state.lock().renewals.keys().cloned());
        all.into_iter().filter(|daemon| self.is_alive(daemon)).collect()
    }

    /// Whether a job that one daemon should do for all falls to this one.
    pub fn is_first_for(&self, subject: &str) -> bool {
        self.living().into_iter().max_by_key(|daemon| rank(daemon, subject)).as_ref() == Some(&self.daemon)
    }

    /// When a lease last ran out without having been given up, by the store's clock.
    pub fn latest_death_ms(&self) -> Option<u64> {
        let state = self.state.lock();
        let now = state.renewals.get(&self.daemon)?;
        state
            .renewals
            .values()
            .map(|renewed| *renewed + self.length)
            .filter(|end| end <= now)
            .max()
            .map(unix_ms)
    }

    /// Refuses while a daemon lives that would claim no name and announce no change. Its lease has no version.
    pub fn check_none_is_older(&self) -> Result<()> {
        let is_older = |found: &Listed| found.size == UNVERSIONED && self.is_alive(&found.name);
        let Some(older) = self.bucket.list_quickly(FOLDER)?.into_iter().find(is_older) else { return Ok(()) };
        Err(conflict!(
            "the daemon {} is of an earlier release; stop it before this one joins its bucket",
            older.name
        ))
    }

    /// Whether the last daemon of this home ended without giving its lease up. It is asked before the first renewal.
    pub fn was_left_behind(&self) -> Result<bool> {
        Ok(self.bucket.get(&self.key(), 1 << 10)?.is_some())
    }

    pub fn give_up(&self) -> Result<()> {
        self.state.lock().valid_until = Duration::ZERO;
        Ok(self.bucket.delete(&self.key())?)
    }
}
