//! The emulated host has no network and no tools, so the process outside runs its builds' host_tasks.
//!
//! The daemon inside prints a number. The one outside fetches that task over the API, which keeps
//! passwords off the console, and posts what comes of it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use forkling_engine::sources::Digest;
use forkling_engine::{Config, Error, ErrorKind, HostTask, HostTaskRunner, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Client;
use crate::api::{Answer, Daemon, Shared};

const MARK: &str = "forkling-emulated-task ";
/// Until the number is printed again, since the kernel may have printed into the middle of it.
const REMINDER: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
enum Report {
    Line(String),
    Done(Result<Option<Digest>>),
}

struct Waiting {
    /// Until it is fetched.
    task: Option<HostTask>,
    reports: mpsc::Sender<Report>,
}

#[derive(Default)]
pub(crate) struct HostTasks {
    waiting: Mutex<HashMap<u64, Waiting>>,
    next: AtomicU64,
}

impl HostTasks {
    pub fn host_task_runner(self: Arc<Self>) -> HostTaskRunner {
        HostTaskRunner(Arc::new(move |task, say| {
            let (number, (reports, received)) = (self.next.fetch_add(1, Ordering::Relaxed), mpsc::channel());
            self.waiting.lock().insert(number, Waiting { task: Some(task), reports });
            let result = loop {
                if self.waiting.lock()[&number].task.is_some() {
                    let _ = io::stdout().write_all(format!("{MARK}{number}\n").as_bytes());
                }
                match received.recv_timeout(REMINDER) {
                    Ok(Report::Line(line)) => say(line),
                    Ok(Report::Done(result)) => break result,
                    Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
                }
            };
            self.waiting.lock().remove(&number);
            result
        }))
    }
}

pub(crate) fn routes() -> Router<Arc<Daemon>> {
    Router::new().route("/host_tasks/{number}", get(fetch).post(report))
}

fn unknown() -> Error {
    Error::new(ErrorKind::NotFound, "no such task is waiting")
}

async fn fetch(State(daemon): Shared, Path(number): Path<u64>) -> Answer<Json<HostTask>> {
    let task = daemon.host_tasks.waiting.lock().get_mut(&number).and_then(|waiting| waiting.task.take());
    Ok(Json(task.ok_or_else(unknown)?))
}

async fn report(State(daemon): Shared, Path(number): Path<u64>, body: Bytes) -> Answer<Json<()>> {
    let report = serde_json::from_slice(&body).map_err(Error::failed)?;
    let _ = daemon.host_tasks.waiting.lock().get(&number).ok_or_else(unknown)?.reports.send(report);
    Ok(Json(()))
}

/// Outside: if this line of the console announces an task, sets about it and returns true.
pub(crate) fn run_if_announced(line: &str, client: &Client, config: &Config) -> bool {
    let Some(number) = line.strip_prefix(MARK).and_then(|number| number.parse::<u64>().ok()) else {
        return false;
    };
    let (client, Config { home, cache, .. }) = (client.clone(), config.clone());
    thread::spawn(move || {
        let path = format!("/host_tasks/{number}");
        let Ok(task) = client.call::<HostTask>("GET", &path, None::<&()>) else { return };
        let post = |report| _ = client.call::<()>("POST", &path, Some(&report));
        post(Report::Done(task.run(&home, &cache, &|line| post(Report::Line(line)))));
    });
    true
}
