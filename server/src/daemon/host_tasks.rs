//! The emulated host has no network and no tools, so the process outside runs the tasks of builds that need them.
//!
//! The daemon inside prints a number. The one outside fetches that task over the API, which keeps
//! passwords off the console, and posts what comes of it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use forkling_engine::{Error, ErrorKind, HostTask, HostTaskRunner, Result};
use parking_lot::Mutex;

use crate::api::HostTaskReport;

/// Comes before a task's number on the console.
pub(crate) const MARK: &str = "forkling-emulated-task ";
/// Until the number is printed again, since the kernel may have printed into the middle of it.
const REMINDER: Duration = Duration::from_secs(5);

struct Waiting {
    /// Until it is fetched.
    task: Option<HostTask>,
    reports: mpsc::Sender<HostTaskReport>,
}

#[derive(Default)]
pub(crate) struct HostTasks {
    waiting: Mutex<HashMap<u64, Waiting>>,
    next: AtomicU64,
}

impl HostTasks {
    pub fn runner(self: Arc<Self>) -> HostTaskRunner {
        HostTaskRunner(Arc::new(move |task, say| {
            let number = self.next.fetch_add(1, Ordering::Relaxed);
            let (reports, received) = mpsc::channel();
            self.waiting.lock().insert(number, Waiting { task: Some(task), reports });
            let result = loop {
                if self.waiting.lock()[&number].task.is_some() {
                    let _ = io::stdout().write_all(format!("{MARK}{number}\n").as_bytes());
                }
                match received.recv_timeout(REMINDER) {
                    Ok(HostTaskReport::Line(line)) => say(line),
                    Ok(HostTaskReport::Done(result)) => break result,
                    Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
                }
            };
            self.waiting.lock().remove(&number);
            result
        }))
    }

    /// Hands a task out, once.
    pub fn take(&self, number: u64) -> Result<HostTask> {
        self.waiting.lock().get_mut(&number).and_then(|waiting| waiting.task.take()).ok_or_else(unknown)
    }

    pub fn report(&self, number: u64, report: HostTaskReport) -> Result<()> {
        let _ = self.waiting.lock().get(&number).ok_or_else(unknown)?.reports.send(report);
        Ok(())
    }
}

fn unknown() -> Error {
    Error::new(ErrorKind::NotFound, "no such task is waiting")
}
