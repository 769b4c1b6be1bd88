//! The sandbox that a request is for, and the way to its agent.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use forkling_engine::{Engine, Error, ErrorKind, SandboxInfo, Settings, State};
use forkling_protocol::client::understand;
use forkling_protocol::frame::{self, Frame, HEADER_LEN, Kind};
use forkling_protocol::{Call, Reply, Request, VERSION};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::daemon::{Daemon, Lane};
use crate::http::{Problem, Refusal, Result, into_async};

/// One operation of the agent's protocol, without blocking.
pub(crate) struct Conversation {
    pub target: Target,
    pub stream: UnixStream,
    /// What has arrived of the next frame.
    received: Vec<u8>,
}

impl Conversation {
    /// Sends a request to the agent of a sandbox that runs.
    pub async fn open(target: &Target, request: Request) -> Result<Self> {
        let stream = target.connect().await?;
        let mut conversation = Self { target: target.clone(), stream, received: Vec::new() };
        let call =
            serde_json::to_vec(&Call { version: VERSION, request }).expect("plain data always encodes");
        conversation.send(Kind::MESSAGE, &call).await?;
        Ok(conversation)
    }

    /// Sends a request, and gives its first reply.
    pub async fn ask(target: &Target, request: Request) -> Result<Reply> {
        Self::open(target, request).await?.reply().await
    }

    /// Nothing is lost if the future is dropped, and nothing is read beyond the frame.
    pub async fn frame(&mut self) -> Result<Frame> {
        loop {
            if let Some((frame, _)) = frame::decode(&self.received)? {
                self.received.clear();
                return Ok(frame);
            }
            let header = self.received.first_chunk().copied();
            let payload = header.map(frame::decode_header).transpose()?.map_or(0, |(_, len)| len);
            let missing = HEADER_LEN + payload - self.received.len();
            self.received.reserve(missing);
            let read = (&mut self.stream).take(missing as u64).read_buf(&mut self.received).await;
            ensure!(read.is_ok_and(|len| len > 0), self.target.why_cut().await);
        }
    }

    /// The next known reply, passing over any output. `Failed` becomes an error.
    pub async fn reply(&mut self) -> Result<Reply> {
        loop {
            if let Some(reply) = reply_in(&self.frame().await?)? {
                return Ok(reply);
            }
        }
    }

    pub async fn done(&mut self) -> Result<()> {
        if self.reply().await? == Reply::Done { Ok(()) } else { Err(unexpected()) }
    }

    pub async fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        let written = self.stream.write_all(&frame::encode(kind, payload)?).await;
        if written.is_ok() { Ok(()) } else { Err(self.target.why_cut().await) }
    }

    /// For a small last frame, from where nothing can wait. It is lost if the connection has no room.
    pub fn send_if_possible(&self, kind: Kind, payload: &[u8]) {
        if let Ok(frame) = frame::encode(kind, payload) {
            let _ = self.stream.try_write(&frame);
        }
    }
}

/// The known reply that a frame holds, if any. `Failed` becomes an error.
pub(crate) fn reply_in(frame: &Frame) -> Result<Option<Reply>> {
    Ok(understand(frame, &mut |_| {})?)
}

pub(crate) fn unexpected() -> Problem {
    forkling_protocol::Error::Unexpected.into()
}

/// A sandbox that traffic has woken gets at least this long before it times out again.
const LEAST_AWAKE: u64 = 300;

/// A handler of a sandbox's routes gets it by taking it as an argument, once the request's token has been checked.
#[derive(Clone)]
pub(crate) struct Target {
    pub daemon: Daemon,
    /// As it was when the request came.
    pub info: Arc<SandboxInfo>,
}

impl FromRequestParts<()> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, (): &()) -> Result<Self> {
        parts.extensions.remove().ok_or_else(|| Problem::invalid("the request names no sandbox"))
    }
}

impl Target {
    pub fn id(&self) -> &str {
        self.info.id.as_str()
    }

    /// Resumes it if it has auto-resume, or was paused only by the daemon's stop and so still has its deadline.
    pub async fn wake(&self) -> Result<()> {
        let lifetime = &self.info.settings.lifetime;
        let sleeps_when_idle = self.info.settings.idle_ms.is_some();
        match self.info.state {
            State::Running => Ok(()),
            // Any use wakes one that sleeps when idle, and leaves its time-out as it is.
            State::Paused if sleeps_when_idle && !lifetime.auto_resume => self.check_has_memory().await,
            State::Paused if lifetime.auto_resume || lifetime.deadline_ms.is_some() => {
                self.check_has_memory().await?;
                self.in_turn(|engine, id| engine.wake(id, rearm)).await.map(drop)
            }
            _ => Err(self.stopped(&self.info)),
        }
    }

    /// Traffic never boots a sandbox: the processes that it is meant for would be gone.
    async fn check_has_memory(&self) -> Result<()> {
        let why = "it is paused with its files only; connect to boot it";
        ensure!(!self.in_turn(Engine::is_paused_without_memory).await?, Problem::not_running(self.id(), why));
        Ok(())
    }

    /// A stream to the agent of a sandbox that runs.
    pub async fn connect(&self) -> Result<UnixStream> {
        Ok(into_async(self.in_turn(Engine::connect_if_running).await?)?)
    }

    async fn in_turn<T: Send + 'static>(&self, work: fn(&Engine, &str) -> Result<T, Error>) -> Result<T> {
        self.daemon.in_turn(self.id(), Lane::Change, work).await.map_err(|error| self.refused(error))
    }

    fn refused(&self, Refusal(status, error): Refusal) -> Problem {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::Conflict => Problem::not_running(self.id(), error),
            _ => Refusal(status, error).into(),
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

fn rearm(Settings { lifetime, .. }: &mut Settings) {
    if lifetime.deadline_ms.is_none() {
        let seconds = lifetime.timeout_seconds.unwrap_or(0).max(LEAST_AWAKE);
        lifetime.time_out_in(Duration::from_secs(seconds));
    }
}
