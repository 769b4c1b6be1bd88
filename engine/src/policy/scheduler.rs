//! Starts and stops the policies, and tells them of sandboxes that change.

use std::sync::Arc;
use std::time::Duration;

use rayon_core::ThreadPoolBuilder;

use super::monitor::Monitor;
use super::pressure::Pressure;
use super::recovery_points::RecoveryPoints;
use super::timeouts::Timeouts;
use crate::replication::Lookup;
use crate::sandbox::Sandboxes;
use crate::{Error, Home, Result};

/// So many pauses and removals for time-outs, idleness and budgets are under way at a time.
const THREADS: usize = 8;

pub(crate) struct Scheduler {
    sandboxes: Arc<Sandboxes>,
    timeouts: Arc<Timeouts>,
    monitor: Arc<Monitor>,
    pressure: Arc<Pressure>,
    recovery_points: Option<Arc<RecoveryPoints>>,
}

impl Scheduler {
    /// Without `recovery_delay`, no recovery points are saved.
    pub fn new(home: &Home, lookup: &Lookup, recovery_delay: Option<Duration>) -> Result<Arc<Self>> {
        let sandboxes = &lookup.sandboxes;
        let pool = ThreadPoolBuilder::new()
            .num_threads(THREADS)
            .thread_name(|_| "scheduler".to_owned())
            // The panic has been printed. Without a handler it would end the process, and every guest with it.
            .panic_handler(drop)
            .build()
            .map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?;
        let pool = Arc::new(pool);
        Ok(Arc::new(Self {
            sandboxes: sandboxes.clone(),
            timeouts: Arc::new(Timeouts { home: home.clone(), lookup: lookup.clone(), pool: pool.clone() }),
            monitor: Monitor::new(sandboxes, pool),
            pressure: Pressure::new(sandboxes),
            recovery_points: recovery_delay.map(|delay| RecoveryPoints::new(sandboxes, delay)),
        }))
    }

    pub fn start(self: &Arc<Self>) -> Result<()> {
        let scheduler = Arc::downgrade(self);
        self.sandboxes.on_change(move |sandbox| {
            let Some(scheduler) = scheduler.upgrade().filter(|_| sandbox.is_running()) else { return };
            scheduler.monitor.watch(sandbox);
            scheduler.pressure.wake();
            if let Some(points) = &scheduler.recovery_points {
                points.task.request();
            }
        });
        self.monitor.start().map_err(Error::failed)?;
        self.pressure.start().map_err(Error::failed)?;
        if let Some(points) = &self.recovery_points {
            points.start().map_err(Error::failed)?;
        }
        self.timeouts.start().map_err(Error::failed)
    }

    pub fn stop(&self) {
        self.sandboxes.registry.deadlines.close();
        if let Some(points) = &self.recovery_points {
            points.task.stop();
        }
        self.pressure.task.stop();
        self.monitor.task.stop();
    }
}
