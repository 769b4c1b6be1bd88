//! Runs the policies: it wakes each when a sandbox changes, and again for as long as there is something to look at.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rayon_core::ThreadPoolBuilder;

use super::monitor::{self, Monitor};
use super::pressure::Pressure;
use super::recovery_points::RecoveryPoints;
use super::timeouts::Timeouts;
use crate::replication::Replicator;
use crate::sandbox::Sandboxes;
use crate::util::{BackgroundTask, calling};
use crate::{Home, Result};

/// So many pauses and removals for time-outs, idleness and budgets are under way at a time.
const THREADS: usize = 8;
/// A crash forgets up to this much of the usage report.
const SAVE_USAGE: Duration = Duration::from_secs(60);

pub(crate) struct Scheduler {
    sandboxes: Arc<Sandboxes>,
    timeouts: Arc<Timeouts>,
    monitor: Arc<Monitor>,
    pressure: Pressure,
    recovery_points: Option<RecoveryPoints>,
    monitor_task: BackgroundTask,
    pressure_task: BackgroundTask,
    recovery_task: BackgroundTask,
    usage_task: BackgroundTask,
}

impl Scheduler {
    /// Without `recovery_delay`, no recovery points are saved.
    pub fn new(
        home: &Home,
        sandboxes: &Arc<Sandboxes>,
        replicator: &Replicator,
        recovery_delay: Option<Duration>,
    ) -> Result<Arc<Self>> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(THREADS)
            .thread_name(|_| "scheduler".to_owned())
            // The panic has been printed. Without a handler it would end the process, and every guest with it.
            .panic_handler(drop)
            .build()
            .map_err(|error| failed!("cannot start a thread: {error}"))?;
        let pool = Arc::new(pool);
        Ok(Arc::new(Self {
            sandboxes: sandboxes.clone(),
            timeouts: Timeouts::new(home.clone(), sandboxes.clone(), replicator.clone(), pool.clone()).into(),
            monitor: Monitor::new(sandboxes.clone(), pool).into(),
            pressure: Pressure::new(sandboxes.clone()),
            recovery_points: recovery_delay.map(|delay| RecoveryPoints::new(sandboxes.clone(), delay)),
            monitor_task: BackgroundTask::default(),
            pressure_task: BackgroundTask::default(),
            recovery_task: BackgroundTask::default(),
            usage_task: BackgroundTask::default(),
        }))
    }

    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let scheduler = Arc::downgrade(self);
        self.sandboxes.on_change(move |sandbox| {
            let Some(scheduler) = scheduler.upgrade().filter(|_| sandbox.is_running()) else { return };
            if scheduler.monitor.watch(sandbox) {
                scheduler.monitor_task.request();
            }
            scheduler.pressure_task.request_in(scheduler.pressure.safe_interval());
            scheduler.recovery_task.request();
            scheduler.usage_task.request();
        });
        self.monitor_task.start("monitor", monitor::TICK, calling(self, Self::run_monitor))?;
        self.pressure_task.start("pressure", Duration::ZERO, calling(self, Self::run_pressure))?;
        self.usage_task.start("usage", SAVE_USAGE, calling(self, Self::run_usage))?;
        if let Some(points) = &self.recovery_points {
            self.recovery_task.start(
                "recovery points",
                points.interval(),
                calling(self, Self::run_recovery),
            )?;
        }
        self.timeouts.start()
    }

    fn run_monitor(&self) {
        if self.monitor.look() {
            self.monitor_task.request();
        }
    }

    fn run_pressure(&self) {
        let running = self.sandboxes.registry.running();
        let next = self.pressure.look(&running);
        if !running.is_empty() {
            self.pressure_task.request_in(next);
        }
    }

    fn run_recovery(&self) {
        let running = self.sandboxes.registry.running();
        if let Some(points) = self.recovery_points.as_ref().filter(|_| !running.is_empty()) {
            self.recovery_task.request();
            points.look(running);
        }
    }

    fn run_usage(&self) {
        let has_more = !self.sandboxes.registry.running().is_empty();
        if self.sandboxes.save_usage().is_err() || has_more {
            self.usage_task.request();
        }
    }

    pub fn stop(&self) {
        self.sandboxes.registry.deadlines.close();
        self.usage_task.stop();
        self.recovery_task.stop();
        self.pressure_task.stop();
        self.monitor_task.stop();
    }
}
