//! Pauses sandboxes that are idle or have spent their budget. It looks only at those that can be, and else sleeps.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::catalog::Survives;
use crate::engine::Core;
use crate::guest::Guest;
use crate::lifecycle::Cause;
use crate::sandbox::{Sandbox, Status, Turn};
use crate::{PauseOptions, Result, SandboxId};

/// A budget is overdrawn by up to this for each vCPU that is busy.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// A guest works if it uses a twentieth of a processor for this long. It is also the least idle time.
pub(crate) const SPELL: Duration = Duration::from_secs(1);
const WORKING_SHARE: u32 = 20;
const RETRY: Duration = Duration::from_secs(5);
/// A crash forgets up to this much of the meters.
const SAVE_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Monitor {
    watched: Mutex<HashMap<SandboxId, Weak<Sandbox>>>,
    saved_at: Mutex<Option<Instant>>,
}

/// What is known of one guest's doings.
pub(crate) struct Activity {
    /// The last request, or the end of the last spell of work.
    latest: Instant,
    /// When this spell began, and the guest's processor time then.
    spell: (Instant, Duration),
    /// `None` while a thread is seeing to its pause.
    next_try: Option<Instant>,
}

impl Default for Activity {
    fn default() -> Self {
        let now = Instant::now();
        Self { latest: now, spell: (now, Duration::ZERO), next_try: Some(now) }
    }
}

impl Guest {
    pub fn note_activity(&self) {
        self.activity.lock().latest = Instant::now();
    }

    /// How long it has gone without a request or work.
    fn quiet_for(&self) -> Duration {
        let (mut activity, now, used) = (self.activity.lock(), Instant::now(), self.worker.cpu_time());
        let (began, before) = activity.spell;
        let has_worked = used.saturating_sub(before) * WORKING_SHARE >= SPELL;
        if has_worked || self.console.is_taken() {
            activity.latest = now;
        }
        if has_worked || now - began >= SPELL {
            activity.spell = (now, used);
        }
        now - activity.latest
    }

    /// Also asks the worker. A guest can be waiting for a processor, or for an answer on an open connection.
    fn has_been_idle_for(&self, time: Duration) -> Result<bool> {
        if self.quiet_for() < time || self.worker.is_runnable() {
            return Ok(false);
        }
        let silent = self.worker.time_without_connections()?;
        let mut activity = self.activity.lock();
        activity.latest = activity.latest.max(Instant::now().checked_sub(silent).unwrap_or(activity.latest));
        Ok(silent >= time)
    }
}

impl Core {
    /// Has the monitor look after the sandbox for as long as it runs with an idle time or a budget.
    pub(crate) fn watch(&self, sandbox: &Arc<Sandbox>) {
        let status = sandbox.status();
        if self.needs_watching(&status) {
            self.monitor.watched.lock().insert(status.record.id, Arc::downgrade(sandbox));
            self.tick.request();
        }
    }

    fn needs_watching(&self, Status { record, guest }: &Status) -> bool {
        guest.is_some()
            && (record.settings.idle_ms.is_some()
                || self.catalog.lineage().budget(record.id.as_str()).is_some())
    }

    fn watched(&self) -> Vec<(Arc<Sandbox>, Status)> {
        let mut all = Vec::new();
        self.monitor.watched.lock().retain(|_, sandbox| {
            let found = sandbox.upgrade().map(|sandbox| (sandbox.clone(), sandbox.status()));
            found.filter(|(_, status)| self.needs_watching(status)).map(|found| all.push(found)).is_some()
        });
        all
    }

    pub(crate) fn look_after_sandboxes(self: &Arc<Self>) {
        let watched = self.watched();
        let guests = || {
            watched
                .iter()
                .filter_map(|(sandbox, Status { record, guest })| Some((sandbox, record, guest.clone()?)))
        };
        guests().for_each(|(_, record, guest)| self.charge(&record.id, &guest));
        let is_short = !watched.is_empty() && self.runtime.memory.is_short();
        for (sandbox, record, guest) in guests() {
            let patience = record.settings.idle().map(|idle| if is_short { SPELL } else { idle });
            let is_due = patience.is_some_and(|patience| guest.quiet_for() >= patience)
                || self.check_budget(record.id.as_str()).is_err();
            if is_due {
                self.pause_in_background(sandbox, guest);
            }
        }
        let mut saved_at = self.monitor.saved_at.lock();
        if saved_at.is_none_or(|time| time.elapsed() >= SAVE_EVERY) {
            *saved_at = Some(Instant::now());
            // What is not written now is tried again with the next write.
            let _ = self.catalog.write(Survives::Crash, |_| Ok(()));
        }
        (!watched.is_empty()).then(|| self.tick.request());
    }

    /// A pause takes a while, and the other sandboxes must not wait for it.
    fn pause_in_background(self: &Arc<Self>, sandbox: &Arc<Sandbox>, guest: Arc<Guest>) {
        if guest.activity.lock().next_try.take_if(|time| *time <= Instant::now()).is_none() {
            return;
        }
        let try_again = |guest: &Guest, after| guest.activity.lock().next_try = Some(Instant::now() + after);
        let (core, sandbox, own) = (self.clone(), sandbox.clone(), guest.clone());
        let work = move || {
            let Ok(mut turn) = core.turn(&sandbox) else { return };
            let id = turn.status().record.id;
            let outcome = match core.check_budget(id.as_str()) {
                Err(spent) if turn.status().guest.is_some() => core
                    .pause_in(&mut turn, PauseOptions::default(), Cause::Budget(spent.to_string()))
                    .map(drop),
                _ => core.sleep_if_idle(&mut turn, core.runtime.memory.is_short()).map(drop),
            };
            let outcome =
                outcome.inspect_err(|error| tracing::warn!("sandbox {id} runs on for now: {error}"));
            try_again(&own, outcome.map_or(RETRY, |()| Duration::ZERO));
        };
        thread::Builder::new().spawn(work).map_or_else(|_| try_again(&guest, RETRY), drop);
    }

    fn sleep_if_idle(&self, turn: &mut Turn<'_>, is_short_of_memory: bool) -> Result<bool> {
        let Status { record, guest } = turn.status();
        let Some((guest, idle)) = guest.zip(record.settings.idle()) else { return Ok(false) };
        let (time, reason) = match is_short_of_memory {
            true => (SPELL, "it was idle while the host was short of memory".to_owned()),
            false => (idle, format!("it was idle for {}", humantime::format_duration(idle))),
        };
        if !guest.has_been_idle_for(time)? {
            return Ok(false);
        }
        self.pause_in(turn, PauseOptions::default(), Cause::Idle(reason))?;
        guest.worker.wait();
        Ok(true)
    }

    /// Frees memory by pausing the sandbox that has been idle longest, of those that may sleep. Returns whether one was.
    pub(crate) fn sleep_one(&self) -> bool {
        let mut watched = self.watched();
        watched.sort_by_cached_key(|(_, status)| status.guest.as_ref().map(|guest| guest.quiet_for()));
        watched.iter().rev().any(|(sandbox, _)| {
            // The caller may have a turn of its own, so it waits for no other.
            let turn = sandbox.take_turn_within(Duration::ZERO).and_then(Result::ok);
            turn.is_some_and(|mut turn| self.sleep_if_idle(&mut turn, true).unwrap_or(false))
        })
    }
}
