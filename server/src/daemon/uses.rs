//! Counts the requests and streams under way, so that a drain can move a sandbox between two of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

/// New requests are held back for those under way only while all of these are younger than this. An older one may be
/// waiting for a new one, as a command does for its input.
const YOUNG: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(5);

#[derive(Default)]
struct State {
    /// When each began.
    under_way: Vec<Instant>,
    is_held: bool,
}

/// By the ids of sandboxes.
#[derive(Default)]
pub(crate) struct Uses {
    all: Mutex<HashMap<String, State>>,
    released: Notify,
}

/// One request, with its stream.
pub(crate) struct Use(Arc<Uses>, String, Instant);

/// Keeps new requests for a sandbox waiting.
pub(crate) struct Hold(Arc<Uses>, String);

impl Uses {
    fn change<T>(&self, id: &str, change: impl FnOnce(&mut State) -> T) -> T {
        let mut all = self.all.lock();
        let state = all.entry(id.to_owned()).or_default();
        let result = change(state);
        if state.under_way.is_empty() && !state.is_held {
            all.remove(id);
        }
        result
    }

    /// Waits while the sandbox is held.
    pub async fn enter(self: &Arc<Self>, id: &str) -> Use {
        loop {
            let (released, now) = (self.released.notified(), Instant::now());
            if self.change(id, |state| (!state.is_held).then(|| state.under_way.push(now))).is_some() {
                return Use(self.clone(), id.to_owned(), now);
            }
            released.await;
        }
    }

    pub fn is_in_use(&self, id: &str) -> bool {
        self.change(id, |state| !state.under_way.is_empty())
    }

    /// Holds the sandbox once nothing is under way in it, or else at `deadline`.
    pub async fn hold(self: &Arc<Self>, id: &str, deadline: Instant) -> Hold {
        let hold = Hold(self.clone(), id.to_owned());
        loop {
            let is_late = Instant::now() >= deadline;
            let (was_held, is_held, is_free) = self.change(id, |state| {
                let is_held = is_late || state.under_way.iter().all(|began| began.elapsed() < YOUNG);
                (std::mem::replace(&mut state.is_held, is_held), is_held, state.under_way.is_empty())
            });
            if is_free || is_late {
                return hold;
            }
            if was_held && !is_held {
                self.released.notify_waiters();
            }
            sleep(POLL).await;
        }
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let Self(uses, id, began) = self;
        uses.change(id, |state| {
            state.under_way.iter().position(|it| it == began).map(|own| state.under_way.swap_remove(own))
        });
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.change(&self.1, |state| state.is_held = false);
        self.0.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_hold_waits_for_a_short_request_and_does_not_block_what_a_long_one_waits_for() {
        let uses = Arc::<Uses>::default();
        let (long, own) = (uses.enter("a").await, uses.clone());
        let holding =
            tokio::spawn(async move { own.hold("a", Instant::now() + Duration::from_secs(600)).await });
        sleep(POLL).await;
        drop(uses.enter("b").await);
        drop(uses.enter("a").await);
        assert!(!holding.is_finished());
        drop(long);
        let hold = holding.await.unwrap();
        assert!(timeout(POLL, uses.enter("a")).await.is_err());
        drop(hold);
        drop(uses.enter("a").await);
        assert!(uses.all.lock().is_empty());
    }
}
