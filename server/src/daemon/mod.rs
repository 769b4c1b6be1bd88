//! What all handlers share, and their way to the engine, whose calls block.

pub mod build_logs;
pub mod builds;
pub mod deliveries;
pub mod door;
pub mod fleet;
pub mod host_tasks;
mod queue;
pub mod tickets;
pub mod uploads;
pub mod uses;

use std::convert::Infallible;
use std::ops::Deref;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use forkling_engine::{Engine, Error, ErrorKind, Home, KeyInfo, Project, Role, State, is_built_in};
use subtle::ConstantTimeEq;
use tokio::sync::{Notify, watch};

use self::builds::Builds;
use self::deliveries::Deliveries;
use self::door::Door;
use self::host_tasks::HostTasks;
pub(crate) use self::queue::Lane;
use self::queue::{MAX_QUEUED, Queues};
use crate::api::Status;
use crate::http::{Answer, Refusal};

/// A handle that is cheap to clone. A handler that takes it as an argument gets one for its request's key.
#[derive(Clone)]
pub(crate) struct Daemon {
    shared: Arc<Shared>,
    /// It sees only the project that the caller acts in.
    pub engine: Engine,
    pub caller: Arc<KeyInfo>,
}

pub(crate) struct Shared {
    pub home: Home,
    pub has_store: bool,
    pub fleet: Option<fleet::Fleet>,
    pub host_tasks: Arc<HostTasks>,
    /// The contents of the home's `key` file, from which tokens are derived too.
    pub home_key: String,
    /// Told of each new event.
    pub logged: watch::Sender<()>,
    /// Told once every sandbox is paused.
    pub stopped: Notify,
    pub door: Door,
    pub queues: Arc<Queues>,
    /// The sandboxes and checkpoints that clients have leased here.
    pub leases: Arc<uses::Uses>,
    pub deliveries: Deliveries,
    pub builds: Builds,
    /// The ids of the builds whose logs are being written.
    pub open_logs: parking_lot::Mutex<std::collections::HashSet<String>>,
    pub tickets: tickets::Tickets,
    pub status: Status,
}

impl Deref for Daemon {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl FromRequestParts<Self> for Daemon {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, daemon: &Self) -> Result<Self, Infallible> {
        Ok(parts.extensions.get().unwrap_or(daemon).clone())
    }
}

impl Daemon {
    /// One for requests that have shown no key.
    pub fn new(engine: &Engine, shared: Shared) -> Self {
        let logged = shared.logged.clone();
        engine.on_event(move || logged.send_replace(()));
        let mut nobody = KeyInfo::of_home();
        nobody.id.clear();
        nobody.role = Role::ReadOnly;
        Self {
            shared: shared.into(),
            engine: engine.acting_as("a request without a key"),
            caller: nobody.into(),
        }
    }

    pub fn authenticate(&self, key: &[u8]) -> Option<KeyInfo> {
        bool::from(key.ct_eq(self.home_key.as_bytes()))
            .then(KeyInfo::of_home)
            .or_else(|| self.engine.authenticate(key))
    }

    /// Gives nothing for a key that has been revoked.
    pub fn key_by_id(&self, id: &str) -> Option<KeyInfo> {
        if id == KeyInfo::HOME { Some(KeyInfo::of_home()) } else { self.engine.key_by_id(id) }
    }

    /// One that sees `project`, for a request that has shown no key.
    pub fn in_project(&self, project: &Project) -> Result<Self, Error> {
        Ok(Self { engine: self.engine.in_project(project)?, ..self.clone() })
    }

    /// The caller has seen to it that `key` may act in `project`.
    pub fn for_key(&self, key: KeyInfo, project: &Project) -> Result<Self, Error> {
        let actor =
            if key.project == *project { key.name.clone() } else { format!("{}/{}", key.project, key.name) };
        Ok(Self {
            shared: self.shared.clone(),
            engine: self.engine.in_project(project)?.acting_as(&actor),
            caller: key.into(),
        })
    }

    pub fn may_write(&self) -> bool {
        self.caller.role >= Role::User
    }

    /// One of the project's names, for what the daemon keeps of all projects together.
    pub fn qualify(&self, name: &str) -> String {
        self.engine.project().qualify(name)
    }

    /// Runs an engine call to its end, even if the client hangs up. A call that may wait for a sandbox goes
    /// through [`Self::in_turn`] instead, or after [`Self::wait_until_free`].
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let engine = self.engine.clone();
        tokio::task::spawn_blocking(move || work(&engine)).await.map_err(Error::failed)?
    }

    /// The same as [`Self::call`], after a look at what other daemons have written to the store.
    pub async fn list<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.call(|engine| {
            engine.refresh();
            work(engine)
        })
        .await
    }

    /// The same as [`Self::call`], once the request heads its lane of the sandbox's queue. Until then it holds no
    /// thread, and a client that hangs up leaves the queue. `work` is given `sandbox`.
    pub async fn in_turn<T: Send + 'static>(
        &self,
        sandbox: &str,
        lane: Lane,
        work: impl FnOnce(&Engine, &str) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        // A sandbox's id and name share a queue. Any other reference, such as the start of an id, has its own.
        let id = self.engine.sandbox(sandbox).map(|info| info.id);
        let queue = self.qualify(id.as_ref().map_or(sandbox, |id| id.as_str()));
        let Some(waiter) = self.queues.join(&queue, lane) else {
            let message = format!("{MAX_QUEUED} requests are waiting for sandbox {sandbox}; try again later");
            return Err(Refusal(StatusCode::TOO_MANY_REQUESTS, Error::new(ErrorKind::Exhausted, message)));
        };
        let turn = waiter.wait().await;
        // Its name may belong to another sandbox by now.
        let was_removed = id.is_some_and(|id| self.engine.sandbox(id.as_str()).is_none());
        ensure!(!was_removed, Error::new(ErrorKind::NotFound, format!("sandbox {sandbox} was removed")));
        let sandbox = sandbox.to_owned();
        let work = move |engine: &Engine| {
            // Held here, since the call goes on if the client hangs up.
            let _turn = turn;
            work(engine, &sandbox)
        };
        Ok(self.call(work).await?)
    }

    /// Waits in the queue until no operation has the sandbox's lock. This comes before a call that needs the lock
    /// only at its start, such as a fork or an export, so that many of those can run side by side.
    pub async fn wait_until_free(&self, source: &str) -> Answer<()> {
        if self.engine.kept_checkpoint(source).is_some() {
            return Ok(());
        }
        let wait = |engine: &Engine, source: &str| {
            // An empty change takes the lock and nothing else. For a sandbox that does not run it would also ask the
            // bucket, and what keeps such a one busy is a resume, which was ahead in this lane.
            if engine.sandbox(source).is_none_or(|info| info.state == State::Running) {
                // The call that follows reports what is wrong.
                let _ = engine.configure(source, |_| ());
            }
            Ok(())
        };
        self.in_turn(source, Lane::Change, wait).await
    }

    /// The engine, once it knows what the store has under this id or name.
    pub async fn catch_up_on(&self, reference: &str) -> Answer<&Engine> {
        if self.has_store {
            self.in_turn(reference, Lane::Inspect, Engine::refresh_one).await?;
        }
        Ok(&self.engine)
    }
}

/// Does `work` again once the disk of a template that comes with Forkling is built, if that was missing.
pub(crate) fn with_disk<T>(
    engine: &Engine,
    template: &str,
    work: impl Fn() -> Result<T, Error>,
) -> Result<T, Error> {
    match work() {
        Err(error) if error.kind() == ErrorKind::NeedsSetup && is_built_in(template) => {
            engine.build_disk(template, &|line| tracing::info!("building the disk of {template}: {line}"))?;
            work()
        }
        other => other,
    }
}
