//! Whether the daemon takes connections, and how many it has.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

const MAX_CONNECTIONS: usize = 8192;
/// How long requests that are under way get before a restart pauses their sandboxes.
const GRACE: Duration = Duration::from_secs(5);

pub(crate) struct Door {
    /// While it is shut, connections finish their answers and close, and new ones wait in the socket's queue.
    pub is_shut: watch::Sender<bool>,
    /// One for each connection that may yet be opened.
    pub permits: Arc<Semaphore>,
    /// Whether the socket outlives the daemon, so that the next one answers those who wait.
    is_kept: bool,
}

impl Door {
    pub fn new(is_kept: bool) -> Self {
        Self { is_shut: watch::Sender::new(false), permits: Semaphore::new(MAX_CONNECTIONS).into(), is_kept }
    }

    /// Called by a request to stop. If a next daemon can answer, clients wait for it instead of being refused.
    pub async fn prepare_to_stop(&self) {
        if self.is_kept {
            self.shut(1, GRACE).await;
        }
    }

    /// Returns once at most `left` connections are open, or after `patience`.
    pub async fn shut(&self, left: usize, patience: Duration) {
        self.is_shut.send_replace(true);
        let deadline = Instant::now() + patience;
        while MAX_CONNECTIONS - self.permits.available_permits() > left && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }

    pub fn reopen(&self) {
        self.is_shut.send_replace(false);
    }
}
