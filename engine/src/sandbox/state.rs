//! The state machine of a sandbox. It only computes records, and touches neither a guest nor the catalog.
//!
//! ```text
//!                      ┌─────────┐ ───── Paused ─────▶ ┌─────────────┐
//!   create, fork ────▶ │         │ ◀──── Started ───── │   paused    │ ◀── import
//!                      │         │                     ├─────────────┤
//!                      │ running │ ───── Exited ─────▶ │   exited    │
//!   Started ─────────▶ │         │ ◀──── Started ───── │             │
//!   (rollback, reboot) │         │                     ├─────────────┤
//!                      │         │ ─── Interrupted ──▶ │ interrupted │
//!                      └─────────┘ ◀──── Started ───── └─────────────┘
//! ```
//!
//! `Saved` moves the durable checkpoint in any state. A daemon that finds a sandbox `running` in its catalog at its
//! start takes it for `interrupted`.

use std::sync::Arc;
use std::time::SystemTime;

use crate::model::{Cause, CauseGuard};
use crate::storage::{DIED, Durable, SandboxRecord};
use crate::{PauseOptions, Project, Result, SandboxId, Settings, Shape, State};

/// The reason of a sandbox that ran on another daemon, which has died.
pub(crate) const LOST: &str = "the daemon that ran it died, or lost touch with the bucket";

/// What can happen to a sandbox.
pub(crate) enum Event {
    /// A guest starts from this checkpoint.
    Started(Durable),
    /// This is now the checkpoint that it falls back to.
    Saved(Durable),
    Paused(Durable, PauseCause),
    /// Its guest powered off or panicked, for this reason.
    Exited(String),
    /// Its worker or its daemon died, for this reason.
    Interrupted(String),
}

/// Why a sandbox is paused.
pub(crate) enum PauseCause {
    Asked(PauseOptions),
    Shutdown,
    HandOver,
    Idle(String),
    /// The host is short of memory or disk.
    Pressure(&'static str),
    Budget(String),
    /// Another daemon has taken it, its disk is about to boot, or it is about to grow.
    Replaced,
}

impl PauseCause {
    /// A pause lifts the time-out, unless the sandbox's user still takes it to be running.
    pub fn lifts_deadline(&self) -> bool {
        matches!(self, Self::Asked(_) | Self::Budget(_))
    }

    /// Whether its worker is worth keeping.
    pub fn may_resume_soon(&self) -> bool {
        matches!(self, Self::Asked(_) | Self::Idle(_))
    }

    /// Whether only its disk is kept.
    pub fn is_files_only(&self) -> bool {
        matches!(self, Self::Asked(PauseOptions { files_only: true }))
    }

    /// Makes the daemon the actor of its event, unless a caller asked for it.
    pub fn cause(&self) -> Option<CauseGuard> {
        match self {
            Self::Asked(_) | Self::Replaced => None,
            Self::Shutdown => Some(Cause::daemon(Some("the daemon was stopping"))),
            Self::HandOver => Some(Cause::daemon(Some(Cause::HAND_OVER))),
            Self::Idle(_) | Self::Pressure(_) | Self::Budget(_) => Some(Cause::daemon(None)),
        }
    }

    fn into_reason(self) -> Option<String> {
        match self {
            Self::Asked(_) | Self::Shutdown | Self::HandOver | Self::Replaced => None,
            Self::Idle(reason) | Self::Budget(reason) => Some(reason),
            Self::Pressure(reason) => Some(reason.to_owned()),
        }
    }
}

/// A sandbox that is about to start from `checkpoint`, with a new id and neither a name nor a parent.
pub(crate) fn created(
    project: &Project,
    template: &str,
    shape: Shape,
    checkpoint: Durable,
    settings: Arc<Settings>,
) -> SandboxRecord {
    SandboxRecord {
        id: SandboxId::random(),
        project: project.clone(),
        name: None,
        template: template.to_owned(),
        shape,
        parent: None,
        created_at: SystemTime::now(),
        state: State::Running,
        reason: None,
        checkpoint,
        settings,
    }
}

/// The sandbox after `event`. Fails if only a running sandbox can have that event, and this one does not run.
pub(crate) fn after(before: &SandboxRecord, event: Event) -> Result<SandboxRecord> {
    use State::{Exited, Interrupted, Paused, Running};
    let mut record = before.clone();
    Ok(match event {
        Event::Started(checkpoint) => {
            if record.settings.lifetime.handed_over {
                Arc::make_mut(&mut record.settings).lifetime.handed_over = false;
            }
            SandboxRecord { state: Running, reason: None, checkpoint, ..record }
        }
        Event::Saved(checkpoint) => SandboxRecord { checkpoint, ..record },
        _ if before.state != Running => return Err(before.refusal()),
        Event::Paused(checkpoint, cause) => {
            if cause.lifts_deadline() && record.settings.lifetime.deadline_ms.is_some() {
                Arc::make_mut(&mut record.settings).lifetime.deadline_ms = None;
            }
            if matches!(cause, PauseCause::HandOver) {
                Arc::make_mut(&mut record.settings).lifetime.handed_over = true;
            }
            SandboxRecord { state: Paused, reason: cause.into_reason(), checkpoint, ..record }
        }
        Event::Exited(reason) => SandboxRecord { state: Exited, reason: Some(reason), ..record },
        Event::Interrupted(reason) => SandboxRecord { state: Interrupted, reason: Some(reason), ..record },
    })
}

/// Whether it stands still only because its daemon went. A fleet starts such a sandbox by itself.
pub(crate) fn is_stranded(record: &SandboxRecord) -> bool {
    match record.state {
        State::Paused => record.settings.lifetime.handed_over,
        State::Interrupted => record.reason.as_deref().is_some_and(|reason| [DIED, LOST].contains(&reason)),
        State::Running | State::Exited => false,
    }
}

/// What a caller asks of a resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resumption {
    /// Refuses a sandbox that has exited or was interrupted.
    Wake,
    /// Takes that back to its last durable checkpoint.
    Recover,
    /// Boots the newest disk of one that does not run.
    RebootIfStopped,
    /// The same, and of one that runs too.
    Reboot,
}

/// What a resume does.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ResumePlan {
    LeaveRunning,
    /// Starts its durable checkpoint, which is all that it has.
    Continue,
    /// Starts its durable checkpoint, and keeps a newer disk.
    Recover,
    /// Boots its newest disk, and keeps its memory. One that runs is paused first.
    Reboot,
    Refuse,
}

pub(crate) fn plan_resume(state: State, asked: Resumption) -> ResumePlan {
    match (state, asked) {
        (_, Resumption::Reboot) => ResumePlan::Reboot,
        (State::Running, _) => ResumePlan::LeaveRunning,
        (_, Resumption::RebootIfStopped) => ResumePlan::Reboot,
        (State::Paused, _) => ResumePlan::Continue,
        (_, Resumption::Recover) => ResumePlan::Recover,
        (_, Resumption::Wake) => ResumePlan::Refuse,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    fn checkpoint(digit: char) -> Durable {
        Durable { id: digit.to_string().repeat(32).parse().unwrap(), sealed_at: SystemTime::UNIX_EPOCH }
    }

    /// A sandbox in that state, which was last saved in 1970.
    pub fn sandbox(state: State, change: impl FnOnce(&mut Settings)) -> SandboxRecord {
        let running = created(&Project::default(), "base", Shape::default(), checkpoint('1'), Arc::default());
        SandboxRecord { state, ..running.with_settings(change).unwrap() }
    }

    #[test]
    fn only_a_running_sandbox_can_pause_or_end() {
        for state in State::ALL {
            let events = [
                (Event::Paused(checkpoint('2'), PauseCause::Asked(PauseOptions::default())), State::Paused),
                (Event::Exited("off".into()), State::Exited),
                (Event::Interrupted("killed".into()), State::Interrupted),
            ];
            for (event, reached) in events {
                let outcome = after(&sandbox(state, |_| ()), event).ok().map(|record| record.state);
                assert_eq!(outcome, (state == State::Running).then_some(reached));
            }
        }
    }

    #[test]
    fn a_start_leads_from_every_state_to_running_and_a_save_changes_no_state() {
        for state in State::ALL {
            let before = SandboxRecord { reason: Some("why".into()), ..sandbox(state, |_| ()) };
            let started = after(&before, Event::Started(checkpoint('2'))).unwrap();
            assert_eq!(
                (started.state, started.reason, started.checkpoint.id),
                (State::Running, None, checkpoint('2').id)
            );
            let saved = after(&before, Event::Saved(checkpoint('2'))).unwrap();
            assert_eq!(
                (saved.state, saved.reason, saved.checkpoint.id),
                (state, before.reason, checkpoint('2').id)
            );
        }
    }

    #[test]
    fn a_guest_that_ends_leaves_its_last_checkpoint_in_place() {
        let ended = after(&sandbox(State::Running, |_| ()), Event::Interrupted("killed".into())).unwrap();
        assert_eq!(ended.checkpoint.id, checkpoint('1').id);
        assert!(ended.refusal().to_string().contains("is interrupted: killed"));
    }

    #[test]
    fn a_pause_that_the_user_does_not_know_of_keeps_the_time_out() {
        let running = sandbox(State::Running, |settings| settings.lifetime.deadline_ms = Some(5));
        let paused = |cause| {
            let record = after(&running, Event::Paused(checkpoint('2'), cause)).unwrap();
            (record.settings.lifetime.deadline_ms, record.reason)
        };
        assert_eq!(paused(PauseCause::Asked(PauseOptions::default())), (None, None));
        assert_eq!(paused(PauseCause::Budget("spent".into())), (None, Some("spent".into())));
        assert_eq!(paused(PauseCause::Shutdown), (Some(5), None));
        assert_eq!(paused(PauseCause::Idle("idle".into())), (Some(5), Some("idle".into())));
        assert_eq!(paused(PauseCause::Pressure("short")), (Some(5), Some("short".into())));
    }

    #[test]
    fn a_sandbox_that_lost_its_guest_goes_back_in_time_only_when_asked_to() {
        use ResumePlan::{Continue, LeaveRunning, Reboot, Recover, Refuse};
        let plans = |asked| State::ALL.map(|state| plan_resume(state, asked));
        assert_eq!(plans(Resumption::Wake), [LeaveRunning, Continue, Refuse, Refuse]);
        assert_eq!(plans(Resumption::Recover), [LeaveRunning, Continue, Recover, Recover]);
        assert_eq!(plans(Resumption::RebootIfStopped), [LeaveRunning, Reboot, Reboot, Reboot]);
        assert_eq!(plans(Resumption::Reboot), [Reboot, Reboot, Reboot, Reboot]);
    }
}
