//! Keeps the credentials for a store, and renews them in the background before they expire.

use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, future};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::timeout;

/// Renewal begins this long before they expire, or half way there if that is later.
const MARGIN: Duration = Duration::from_secs(300);
/// How often keys that may be replaced in their file are read again.
const REREAD: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Less than any request's timeout, so that its error names the real cause.
const MAX_WAIT: Duration = Duration::from_secs(12);
/// A fetch goes on after the requests have stopped waiting, since a program may be asking someone to log in.
const MAX_FETCH: Duration = Duration::from_secs(120);

/// Amazon's keys, or Google's bearer token as the `secret` alone.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Keys {
    pub id: String,
    pub secret: String,
    pub session_token: Option<String>,
    pub expiry: Expiry,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) enum Expiry {
    #[default]
    Never,
    /// They are in a file that another program may rewrite.
    Unknown,
    At(SystemTime),
}

impl Keys {
    fn has_expired(&self) -> bool {
        matches!(self.expiry, Expiry::At(time) if time <= SystemTime::now())
    }

    fn checked(self) -> Result<Self, String> {
        // They go into headers, and the signer panics on what a header cannot hold.
        let parts = [&self.id, &self.secret].into_iter().chain(&self.session_token);
        if parts.into_iter().any(|part| part.contains(char::is_control)) {
            return Err("they contain a control character".into());
        }
        if self.has_expired() {
            return Err("they have expired".into());
        }
        Ok(self)
    }

    fn renewal(&self) -> Option<SystemTime> {
        let now = SystemTime::now();
        match self.expiry {
            Expiry::Never => None,
            Expiry::Unknown => Some(now + REREAD),
            Expiry::At(time) => Some(time - MARGIN.min(time.duration_since(now).unwrap_or_default() / 2)),
        }
    }
}

pub(crate) struct Credentials {
    /// For messages, such as "the profile work".
    source: String,
    fetch: Box<dyn Fn() -> BoxFuture<'static, Result<Keys, String>> + Send + Sync>,
    state: Mutex<State>,
    fetched: Notify,
}

/// Its times are by the wall clock, which goes on while a laptop sleeps.
#[derive(Default)]
struct State {
    keys: Option<Keys>,
    failure: Option<String>,
    /// `None` during a fetch, and once no other will be needed.
    next_fetch: Option<SystemTime>,
}

impl State {
    fn usable(&self) -> Option<Keys> {
        self.keys.clone().filter(|keys| !keys.has_expired())
    }
}

impl Credentials {
    /// Nothing is fetched until it is needed.
    pub fn new<F: Future<Output = Result<Keys, String>> + Send + 'static>(
        source: impl Into<String>,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            source: source.into(),
            fetch: Box::new(move || fetch().boxed()),
            state: Mutex::new(State { next_fetch: Some(SystemTime::UNIX_EPOCH), ..State::default() }),
            fetched: Notify::new(),
        })
    }

    pub fn fixed(source: &str, keys: Keys) -> Arc<Self> {
        Self::new(source, move || future::ready(Ok(keys.clone())))
    }

    /// Waits only if there are no usable keys.
    pub async fn get(self: &Arc<Self>) -> Result<Keys, String> {
        let fetched = self.fetched.notified();
        let is_fetching = {
            let mut state = self.state.lock();
            if state.next_fetch.take_if(|time| *time <= SystemTime::now()).is_some() {
                tokio::spawn(self.clone().renew());
            }
            if let Some(keys) = state.usable() {
                return Ok(keys);
            }
            state.next_fetch.is_none()
        };
        if is_fetching && timeout(MAX_WAIT, fetched).await.is_err() {
            return Err(self.message(&format!("none came within {MAX_WAIT:?}")));
        }
        let state = self.state.lock();
        state.usable().ok_or_else(|| self.message(state.failure.as_deref().unwrap_or("they have expired")))
    }

    /// [`Self::get`], with the error that `object_store` wants.
    pub async fn for_store(self: &Arc<Self>, store: &'static str) -> object_store::Result<Keys> {
        self.get().await.map_err(|cause| object_store::Error::Generic { store, source: cause.into() })
    }

    async fn renew(self: Arc<Self>) {
        // In a task of its own, so that not even a panic ends the renewals.
        let outcome = match tokio::spawn(timeout(MAX_FETCH, (self.fetch)())).await {
            Ok(Ok(outcome)) => outcome.and_then(Keys::checked),
            Ok(Err(_)) => Err(format!("none came within {MAX_FETCH:?}")),
            Err(error) => Err(error.to_string()),
        };
        let mut state = self.state.lock();
        match outcome {
            Ok(keys) => *state = State { next_fetch: keys.renewal(), keys: Some(keys), failure: None },
            Err(cause) => {
                if state.failure.is_none() && state.usable().is_some() {
                    tracing::warn!("{}; the old ones are used while they last", self.message(&cause));
                }
                state.failure = Some(cause);
                state.next_fetch = Some(SystemTime::now() + PAUSE_AFTER_FAILURE);
            }
        }
        self.fetched.notify_waiters();
    }

    fn message(&self, cause: &str) -> String {
        format!("cannot get credentials from {}: {cause}", self.source)
    }
}

/// Leaves the keys out.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}
