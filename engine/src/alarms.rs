//! Ends or pauses sandboxes, and removes checkpoints, when their time is up.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::catalog::Record;
use crate::engine::Core;
use crate::lifecycle::Cause;
use crate::lookup::Named;
use crate::policy::downtime;
use crate::settings::unix_ms;
use crate::{Error, ErrorKind, OnTimeout, PauseOptions, Result, State};

/// Deadlines are times of day, and the host's clock may be set.
const LONGEST_SLEEP_MS: u64 = 10_000;
const RETRY_MS: u64 = 5000;
/// A removal that is this late was due while no daemon could act, as when the host was suspended. Its time starts anew.
const TOO_LATE: Duration = Duration::from_secs(120);
const BETWEEN_HEARTBEATS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Alarms {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    by_time: BTreeSet<(u64, String)>,
    by_id: HashMap<String, u64>,
    closed: bool,
}

impl Alarms {
    pub fn set(&self, id: &str, time: Option<u64>) {
        let mut queue = self.queue.lock();
        if let Some(old) = queue.by_id.remove(id) {
            queue.by_time.remove(&(old, id.to_owned()));
        }
        if let Some(time) = time {
            queue.by_id.insert(id.to_owned(), time);
            queue.by_time.insert((time, id.to_owned()));
            self.changed.notify_one();
        }
    }

    pub fn close(&self) {
        self.queue.lock().closed = true;
        self.changed.notify_one();
    }

    /// Waits for the next one to ring, or for the close. Gives its time and its id. While any is set, `heartbeat` is
    /// called every few seconds.
    fn next(&self, mut heartbeat: impl FnMut()) -> Option<(u64, String)> {
        let mut queue = self.queue.lock();
        loop {
            if !queue.by_time.is_empty() {
                MutexGuard::unlocked(&mut queue, &mut heartbeat);
            }
            if queue.closed {
                return None;
            }
            match queue.by_time.first().map(|(time, _)| time.saturating_sub(unix_ms(SystemTime::now()))) {
                Some(0) => return queue.by_time.pop_first().inspect(|(_, id)| _ = queue.by_id.remove(id)),
                Some(left) => {
                    _ = self.changed.wait_for(&mut queue, Duration::from_millis(left.min(LONGEST_SLEEP_MS)))
                }
                None => self.changed.wait(&mut queue),
            }
        }
    }
}

impl Record {
    /// When it will be removed for having been paused too long.
    pub fn expires_ms(&self) -> Option<u64> {
        let lifetime = &self.settings.lifetime;
        let seconds = lifetime
            .retention_seconds
            .filter(|_| self.state == State::Paused && lifetime.deadline_ms.is_none())?;
        Some(self.retained_from_ms().saturating_add(seconds.saturating_mul(1000)))
    }

    /// When the retention of a paused sandbox began to count.
    pub fn retained_from_ms(&self) -> u64 {
        unix_ms(self.checkpoint.sealed_at).max(self.settings.lifetime.retention_from_ms.unwrap_or(0))
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.settings.lifetime.deadline_ms.or_else(|| self.expires_ms())
    }
}

impl Core {
    pub(crate) fn start_alarms(self: &Arc<Self>) -> Result<()> {
        let core = self.clone();
        let ring = move || {
            let mut beaten_at = None::<Instant>;
            let mut heartbeat = || {
                if beaten_at.is_none_or(|time| time.elapsed() >= BETWEEN_HEARTBEATS) {
                    beaten_at = Some(Instant::now());
                    downtime::note_alive(&core.home);
                }
            };
            while let Some((time, id)) = core.alarms.next(&mut heartbeat) {
                let retry = |core: &Core, id: &str, error: &dyn std::fmt::Display| {
                    tracing::warn!("{id} has timed out, and stays as it is for now: {error}");
                    core.alarms.set(id, Some(unix_ms(SystemTime::now()) + RETRY_MS));
                };
                // A pause takes a while, and other deadlines must not wait for it.
                let (own, own_id) = (core.clone(), id.clone());
                let work =
                    move || own.time_out(&own_id, time).unwrap_or_else(|error| retry(&own, &own_id, &error));
                thread::Builder::new().spawn(work).map_or_else(|error| retry(&core, &id, &error), drop);
            }
        };
        thread::Builder::new().name("alarms".into()).spawn(ring).map(drop).map_err(Error::failed)
    }

    /// `set_for` is the time of the alarm.
    fn time_out(&self, id: &str, set_for: u64) -> Result<()> {
        let _open = self.while_open()?;
        let since = |time: u64| Duration::from_millis(unix_ms(SystemTime::now()).saturating_sub(time));
        let sandbox = match self.look_up(id) {
            Ok(Named::Sandbox(sandbox)) => sandbox,
            Ok(Named::Checkpoint(entry)) if since(set_for) > TOO_LATE => {
                let life = set_for.saturating_sub(unix_ms(entry.kept.checkpoint.sealed_at));
                self.alarms.set(id, Some(unix_ms(SystemTime::now()).saturating_add(life)));
                return Ok(());
            }
            Ok(Named::Checkpoint(entry)) => return self.remove_checkpoint(&entry),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(error),
        };
        let Ok(mut turn) = self.turn(&sandbox) else { return Ok(()) };
        let record = turn.status().record;
        if record.due_ms().is_none_or(|due| due > unix_ms(SystemTime::now())) {
            self.alarms.set(id, record.due_ms());
            return Ok(());
        }
        let lifetime = &record.settings.lifetime;
        let action = if lifetime.deadline_ms.is_some() { lifetime.on_timeout } else { OnTimeout::Remove };
        tracing::info!(sandbox = %record.id, ?action, "its time is up");
        match (action, record.state) {
            (OnTimeout::Remove, State::Running | State::Paused)
                if record.due_ms().is_some_and(|due| since(due) > TOO_LATE) =>
            {
                self.configure_in(&turn, |settings| settings.lifetime.start_anew(TOO_LATE)).map(drop)
            }
            // One whose guest was lost is kept, since its owner may not know that it needs recovering.
            (OnTimeout::Remove, State::Running | State::Paused) => self.remove_in(&mut turn),
            (_, State::Running) => {
                let options = PauseOptions { files_only: action == OnTimeout::PauseFiles };
                self.pause_in(&mut turn, options, Cause::Asked).map(drop)
            }
            _ => self.configure_in(&turn, |settings| settings.lifetime.deadline_ms = None).map(drop),
        }
    }
}
