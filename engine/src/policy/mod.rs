//! What the engine does for running guests by itself: it saves recovery points, and keeps the host from running out of
//! memory or disk. With no guest running, both sleep.

pub(crate) mod downtime;
mod pressure;
mod recovery_points;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pressure::Pressure;
pub(crate) use recovery_points::Progress;
use recovery_points::RecoveryPoints;

use crate::background::Chore;
use crate::engine::Core;
use crate::guest::Guest;
use crate::sandbox::Sandbox;
use crate::{Result, SandboxId};

pub(crate) struct Policy {
    sandboxes: Mutex<HashMap<SandboxId, Weak<Sandbox>>>,
    recovery_points: Option<RecoveryPoints>,
    pressure: Pressure,
    save: Chore,
    relieve: Chore,
}

/// A sandbox, and the guest that it had when it was listed.
struct Running {
    sandbox: Arc<Sandbox>,
    guest: Arc<Guest>,
}

impl Policy {
    /// Without `recovery_delay`, no recovery points are saved.
    pub fn new(recovery_delay: Option<Duration>) -> Self {
        Self {
            sandboxes: Mutex::default(),
            recovery_points: recovery_delay.map(RecoveryPoints::new),
            pressure: Pressure::default(),
            save: Chore::default(),
            relieve: Chore::default(),
        }
    }

    pub fn start(core: &Arc<Core>) -> Result<()> {
        let own = core.clone();
        core.policy.relieve.start("pressure", Duration::ZERO, move || {
            let Policy { pressure, relieve, .. } = &own.policy;
            let running = own.policy.running();
            let next = pressure.look(&own, &running);
            if !running.is_empty() {
                relieve.request_in(next);
            }
        })?;
        let Some(interval) = core.policy.recovery_points.as_ref().map(RecoveryPoints::interval) else {
            return Ok(());
        };
        let own = core.clone();
        core.policy.save.start("recovery points", interval, move || {
            let Policy { recovery_points, save, .. } = &own.policy;
            let running = own.policy.running();
            if let Some(points) = recovery_points.as_ref().filter(|_| !running.is_empty()) {
                save.request();
                points.save_due(&own, running);
            }
        })
    }

    pub fn stop(&self) {
        self.save.stop();
        self.relieve.stop();
    }

    /// Looks after the sandbox for as long as it runs.
    pub fn watch(&self, core: &Core, id: &SandboxId, sandbox: &Arc<Sandbox>) {
        self.sandboxes.lock().insert(id.clone(), Arc::downgrade(sandbox));
        self.save.request();
        self.relieve.request_in(pressure::safe_interval(core));
    }

    fn running(&self) -> Vec<Running> {
        let mut all = Vec::new();
        self.sandboxes.lock().retain(|_, sandbox| {
            let Some(sandbox) = sandbox.upgrade() else { return false };
            let Some(guest) = sandbox.guest() else { return false };
            all.push(Running { sandbox, guest });
            true
        });
        all
    }
}
