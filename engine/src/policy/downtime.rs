//! Time without a daemon does not count towards time-outs, retention or expiry, since the owner could not act in it.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use crate::storage::{Catalog, SandboxRecord};
use crate::util::now_ms;
use crate::{Home, Result, State};

/// Notes that the daemon runs. If that is lost, more time counts as downtime, which deletes nothing.
pub(crate) fn note_alive(home: &Home) {
    let file = File::options().append(true).create(true).open(home.heartbeat());
    let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
}

/// When a daemon last ran on the home. It must be asked before the catalog is opened.
pub(crate) fn last_alive(home: &Home) -> Option<SystemTime> {
    let modified = |path| fs::metadata(path).and_then(|found| found.modified()).ok();
    modified(home.heartbeat()).max(modified(home.catalog()))
}

/// Moves every deadline on by the time since `last_alive`.
pub(crate) fn make_up(catalog: &Catalog, last_alive: Option<SystemTime>) -> Result<()> {
    let downtime = last_alive.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    let timed = catalog.sandboxes()?.into_iter().filter(|record| record.due_ms().is_some());
    let postponed = timed.map(|record| postponed(&record, downtime)).collect::<Result<Vec<_>>>()?;
    let expiring: Vec<_> = catalog.kept()?.into_iter().filter(|kept| kept.expires_ms.is_some()).collect();
    if postponed.is_empty() && expiring.is_empty() {
        return Ok(());
    }
    catalog.write_freeing(|change| {
        postponed.iter().try_for_each(|record| change.update_sandbox(record, None))?;
        expiring.iter().try_for_each(|kept| change.postpone_expiry(kept.checkpoint.id, downtime))
    })
}

/// The same sandbox, with its time up that much later.
fn postponed(record: &SandboxRecord, delay: Duration) -> Result<SandboxRecord> {
    let delay = u64::try_from(delay.as_millis()).unwrap_or(u64::MAX);
    let retained_from = record.retained_from_ms().saturating_add(delay).min(now_ms());
    record.with_settings(|settings| {
        let lifetime = &mut settings.lifetime;
        lifetime.deadline_ms = lifetime.deadline_ms.map(|deadline| deadline.saturating_add(delay));
        if record.state == State::Paused && lifetime.retention_seconds.is_some() {
            lifetime.retention_from_ms = Some(retained_from);
        }
    })
}
