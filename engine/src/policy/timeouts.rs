//! Ends or pauses sandboxes, and removes checkpoints, when their time is up.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use rayon_core::ThreadPool;

use super::downtime;
use crate::model::Cause;
use crate::replication::Replicator;
use crate::sandbox::{Named, PauseCause, Sandbox, Sandboxes, UserCheckpoint, state};
use crate::storage::SandboxRecord;
use crate::util::{now_ms, unix_ms};
use crate::{ErrorKind, Home, OnTimeout, PauseOptions, Result, Settings, State};

const RETRY_MS: u64 = 5000;
/// A removal that is this late was due while no daemon could act, as when the host was suspended. Its time starts anew.
const TOO_LATE: Duration = Duration::from_secs(120);
const BETWEEN_HEARTBEATS: Duration = Duration::from_secs(1);
/// A sandbox that is busy for longer goes to the back of the queue, so that it holds no thread of the pool.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Timeouts {
    home: Home,
    sandboxes: Arc<Sandboxes>,
    replicator: Replicator,
    pool: Arc<ThreadPool>,
}

#[derive(Debug, PartialEq, Eq)]
enum Action {
    Wait,
    StartAnew,
    Remove,
    Pause { files_only: bool },
    LiftDeadline,
}

fn is_too_late(due_ms: u64, now_ms: u64) -> bool {
    Duration::from_millis(now_ms.saturating_sub(due_ms)) > TOO_LATE
}

/// What is to become of a sandbox at `now_ms`.
fn decide(record: &SandboxRecord, now_ms: u64) -> Action {
    let Some(due_ms) = record.due_ms().filter(|due_ms| *due_ms <= now_ms) else { return Action::Wait };
    let lifetime = &record.settings.lifetime;
    let on_timeout = if lifetime.deadline_ms.is_some() { lifetime.on_timeout } else { OnTimeout::Remove };
    match (on_timeout, record.state) {
        // One whose guest was lost is kept, since its owner may not know that it needs recovering.
        (_, State::Exited | State::Interrupted) => Action::LiftDeadline,
        (OnTimeout::Remove, _) if is_too_late(due_ms, now_ms) => Action::StartAnew,
        (OnTimeout::Remove, _) => Action::Remove,
        (_, State::Running) => Action::Pause { files_only: on_timeout == OnTimeout::PauseFiles },
        (_, State::Paused) => Action::LiftDeadline,
    }
}

impl Timeouts {
    pub fn new(home: Home, sandboxes: Arc<Sandboxes>, replicator: Replicator, pool: Arc<ThreadPool>) -> Self {
        Self { home, sandboxes, replicator, pool }
    }

    /// Starts a thread that runs until the registry's deadlines are closed.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let timeouts = self.clone();
        thread::Builder::new().name("deadlines".into()).spawn(move || timeouts.run()).map(drop)
    }

    fn run(self: &Arc<Self>) {
        let mut beaten_at = None::<Instant>;
        let mut heartbeat = || {
            if beaten_at.is_none_or(|time| time.elapsed() >= BETWEEN_HEARTBEATS) {
                beaten_at = Some(Instant::now());
                downtime::note_alive(&self.home);
            }
        };
        while let Some((due_ms, id)) = self.sandboxes.registry.deadlines.next(&mut heartbeat) {
            let timeouts = self.clone();
            self.pool.spawn(move || {
                if let Err(error) = timeouts.time_out(&id, due_ms) {
                    tracing::warn!("{id} has timed out, and stays as it is for now: {error}");
                    timeouts.sandboxes.registry.deadlines.set(&id, Some(now_ms() + RETRY_MS));
                }
            });
        }
    }

    fn time_out(&self, id: &str, due_ms: u64) -> Result<()> {
        let _open = self.sandboxes.gate.enter()?;
        let _cause = Cause::daemon(Some(Cause::TIME_OUT));
        let Some(project) = self.sandboxes.registry.project_of(id) else { return Ok(()) };
        match self.replicator.find_anywhere(&project, id) {
            Ok(Named::Sandbox(sandbox)) => self.time_out_sandbox(&sandbox, id),
            Ok(Named::Checkpoint(checkpoint)) => self.expire(&checkpoint, due_ms),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn expire(&self, checkpoint: &UserCheckpoint, due_ms: u64) -> Result<()> {
        if !is_too_late(due_ms, now_ms()) {
            return self.sandboxes.remove_checkpoint(checkpoint);
        }
        let life = due_ms.saturating_sub(unix_ms(checkpoint.record().checkpoint.sealed_at));
        self.sandboxes.registry.deadlines.set(&checkpoint.id(), Some(now_ms().saturating_add(life)));
        Ok(())
    }

    fn time_out_sandbox(&self, sandbox: &Arc<Sandbox>, id: &str) -> Result<()> {
        let sandboxes = &self.sandboxes;
        let mut guard = match sandboxes.lock_within(sandbox, LOCK_TIMEOUT) {
            Some(Ok(guard)) => guard,
            Some(Err(_)) => return Ok(()),
            None => {
                sandboxes.registry.deadlines.set(id, Some(now_ms()));
                return Ok(());
            }
        };
        let record = guard.record();
        // Its owner keeps its time. The deadline comes back here with the sandbox.
        let will_come_back = sandboxes.ownership.fleet().is_some() && state::is_stranded(&record);
        if will_come_back || sandboxes.ownership.other_owner(&record.id).is_some() {
            return Ok(());
        }
        let action = decide(&record, now_ms());
        if action != Action::Wait {
            tracing::info!(sandbox = %record.id, ?action, "its time is up");
        }
        let change = |edit: fn(&mut Settings)| sandboxes.configure(&guard, edit).map(drop);
        match action {
            Action::Wait => sandboxes.registry.deadlines.set(id, record.due_ms()),
            Action::StartAnew => change(|settings| settings.lifetime.start_anew(TOO_LATE))?,
            Action::Remove => sandboxes.remove_locked(&mut guard)?,
            Action::Pause { files_only } => {
                sandboxes.pause(&mut guard, PauseCause::Asked(PauseOptions { files_only }))?;
            }
            Action::LiftDeadline => change(|settings| settings.lifetime.deadline_ms = None)?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::state::tests::sandbox;

    fn due_at_1000(state: State, on_timeout: OnTimeout) -> SandboxRecord {
        sandbox(state, |settings| {
            settings.lifetime.deadline_ms = Some(1000);
            settings.lifetime.on_timeout = on_timeout;
        })
    }

    #[test]
    fn a_time_out_never_removes_a_sandbox_that_lost_its_guest() {
        use Action::{LiftDeadline, Pause, Remove, Wait};
        let actions = |on_timeout, now| State::ALL.map(|state| decide(&due_at_1000(state, on_timeout), now));
        assert_eq!(actions(OnTimeout::Remove, 999), [Wait, Wait, Wait, Wait]);
        assert_eq!(actions(OnTimeout::Remove, 1000), [Remove, Remove, LiftDeadline, LiftDeadline]);
        assert_eq!(
            actions(OnTimeout::PauseFiles, 1000),
            [Pause { files_only: true }, LiftDeadline, LiftDeadline, LiftDeadline]
        );
    }

    #[test]
    fn a_removal_that_nobody_could_have_prevented_starts_its_time_anew() {
        assert_eq!(decide(&due_at_1000(State::Running, OnTimeout::Remove), 200_000), Action::StartAnew);
        assert_eq!(
            decide(&due_at_1000(State::Running, OnTimeout::Pause), 200_000),
            Action::Pause { files_only: false }
        );
    }

    #[test]
    fn retention_counts_only_in_a_pause() {
        let action =
            |state| decide(&sandbox(state, |settings| settings.lifetime.retention_seconds = Some(5)), 5000);
        assert_eq!(State::ALL.map(action), [Action::Wait, Action::Remove, Action::Wait, Action::Wait]);
    }
}
