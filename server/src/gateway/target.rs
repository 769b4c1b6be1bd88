//! The sandbox that a request is for, and the way to its agent.

use std::sync::Arc;
use std::time::Duration;

use forkling_engine::{Engine, ErrorKind, SandboxInfo, Settings, State};
use tokio::net::UnixStream;

use crate::daemon::Daemon;
use crate::daemon::queue::Lane;
use crate::http::connection::into_async;
use crate::http::problem::{Problem, Result};
use crate::http::refusal::Refusal;

/// A sandbox that traffic has woken gets at least this long before it times out again.
const LEAST_AWAKE: u64 = 300;

/// Handlers of a sandbox's routes get it as an extension, once the request's token has been checked.
#[derive(Clone)]
pub(crate) struct Target {
    pub daemon: Daemon,
    /// As it was when the request came.
    pub info: Arc<SandboxInfo>,
}

impl Target {
    pub fn id(&self) -> &str {
        self.info.id.as_str()
    }

    /// Resumes it if it has auto-resume, or was paused only by the daemon's stop and so still has its deadline.
    pub async fn wake(&self) -> Result<()> {
        let lifetime = &self.info.settings.lifetime;
        match self.info.state {
            State::Running => Ok(()),
            // Any use wakes one that sleeps when idle, and leaves its time-out as it is.
            State::Paused if self.info.settings.idle_ms.is_some() && !lifetime.auto_resume => {
                self.check_has_memory().await
            }
            State::Paused if lifetime.auto_resume || lifetime.deadline_ms.is_some() => {
                self.check_has_memory().await?;
                let rearm = |Settings { lifetime, .. }: &mut Settings| {
                    if lifetime.deadline_ms.is_none() {
                        let seconds = lifetime.timeout_seconds.unwrap_or(0).max(LEAST_AWAKE);
                        lifetime.time_out_in(Duration::from_secs(seconds));
                    }
                };
                let woken = self
                    .daemon
                    .in_turn(self.id(), Lane::Change, move |engine, id| engine.wake(id, rearm))
                    .await;
                woken.map(drop).map_err(|error| self.refused(error))
            }
            _ => Err(self.stopped(&self.info)),
        }
    }

    /// Traffic never boots a sandbox: the processes that it is meant for would be gone.
    async fn check_has_memory(&self) -> Result<()> {
        match self.daemon.in_turn(self.id(), Lane::Change, Engine::is_paused_without_memory).await {
            Ok(false) => Ok(()),
            Ok(true) => {
                Err(Problem::not_running(self.id(), "it is paused with its files only; connect to boot it"))
            }
            Err(error) => Err(self.refused(error)),
        }
    }

    /// A stream to the agent of a sandbox that runs.
    pub async fn connect(&self) -> Result<UnixStream> {
        let stream = self.daemon.in_turn(self.id(), Lane::Change, Engine::connect_if_running).await;
        Ok(into_async(stream.map_err(|error| self.refused(error))?)?)
    }

    fn refused(&self, Refusal(status, error): Refusal) -> Problem {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::Conflict => Problem::not_running(self.id(), error),
            _ => Problem::new(status, error),
        }
    }

    fn stopped(&self, SandboxInfo { state, reason, .. }: &SandboxInfo) -> Problem {
        let why = reason.as_deref().unwrap_or("connect to resume it");
        Problem::not_running(self.id(), format_args!("it is {}; {why}", state.as_str()))
    }

    /// Why a connection to the agent ended early. It waits for a pause that is under way.
    pub async fn why_cut(&self) -> Problem {
        match self.daemon.in_turn(self.id(), Lane::Diagnose, |engine, id| engine.configure(id, |_| ())).await
        {
            Ok(info) if info.state == State::Running => Problem::conflict(
                "the connection to the sandbox was cut, as by a pause and resume; it is running, so connect again",
            ),
            Ok(info) => self.stopped(&info),
            // The SDKs use these words where a kill breaks their own connection, and programs look for them.
            Err(Refusal(_, error)) if error.kind() == ErrorKind::NotFound => Problem::not_running(
                self.id(),
                "The sandbox was killed or reached its end of life while the request was in flight",
            ),
            Err(error) => self.refused(error),
        }
    }
}
