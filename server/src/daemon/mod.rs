//! What all handlers share, and their way to the engine, whose calls block.

pub mod deliveries;
pub mod host_tasks;

use std::sync::Arc;

use axum::extract::State;
use forkling_engine::{Engine, Error, Home};
use tokio::sync::Notify;

use self::deliveries::Deliveries;
use self::host_tasks::HostTasks;

pub(crate) type Shared = State<Arc<Daemon>>;

pub(crate) struct Daemon {
    pub engine: Engine,
    pub home: Home,
    pub has_store: bool,
    pub host_tasks: Arc<HostTasks>,
    pub key: String,
    /// Told once every sandbox is paused.
    pub stopped: Notify,
    pub deliveries: Deliveries,
    /// What follows `PORT-ID.` in the host name of a sandbox's port.
    pub domain: String,
}

impl Daemon {
    /// Runs an engine call to its end, even if the client hangs up.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let daemon = self.clone();
        tokio::task::spawn_blocking(move || work(&daemon.engine)).await.map_err(Error::failed)?
    }

    /// The same as [`Self::call`], after a look at what other daemons have written to the store.
    pub async fn list<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.call(|engine| {
            engine.refresh();
            work(engine)
        })
        .await
    }

    /// The engine, once it knows what the store has under this id or name.
    pub async fn catch_up_on(self: &Arc<Self>, reference: &str) -> Result<&Engine, Error> {
        if self.has_store {
            let reference = reference.to_owned();
            self.call(move |engine| engine.refresh_one(&reference)).await?;
        }
        Ok(&self.engine)
    }
}
