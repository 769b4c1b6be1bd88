//! How a daemon leaves its fleet: it goes on serving while it hands its sandboxes over, each between two requests.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use forkling_engine::{Engine, Result, Transport};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::builder;
use super::tracking::EVERYTHING;
use crate::daemon::Daemon;
use crate::daemon::fleet::Fleet;

/// So many sandboxes are uploaded ahead at a time, and so many stand still.
const AT_ONCE: usize = 4;
/// A load balancer that still sends requests has not noticed yet.
const QUIET: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(20);
/// For peers to hear that this daemon has left.
const FAREWELL: Duration = Duration::from_millis(200);

struct Drain<'a> {
    daemon: &'a Daemon,
    fleet: &'a Fleet,
    deadline: Instant,
    uploading: Semaphore,
    moving: Semaphore,
}

/// Ends with `close`. If that fails, the daemon is back in its fleet.
pub(crate) async fn drain(daemon: &Daemon, fleet: &Fleet, close: fn(&Engine) -> Result<()>) -> Result<()> {
    let _only_one = fleet.draining.lock().await;
    if fleet.has_left.load(SeqCst) {
        return Ok(());
    }
    let set_draining = |is_draining| {
        daemon.engine.set_draining(is_draining);
        fleet.is_draining.store(is_draining, SeqCst);
        fleet.peers.changed.send_replace(());
    };
    set_draining(true);
    let [uploading, moving] = [(); 2].map(|()| Semaphore::new(AT_ONCE));
    Drain { daemon, fleet, deadline: Instant::now() + fleet.drain_time, uploading, moving }.run().await;
    daemon.call(close).await.inspect_err(|_| set_draining(false))?;
    fleet.has_left.store(true, SeqCst);
    fleet.peers.changed.send_replace(());
    sleep(FAREWELL).await;
    Ok(())
}

impl Drain<'_> {
    async fn run(&self) {
        let (mut under_way, mut taken_up) = (FuturesUnordered::new(), HashSet::new());
        loop {
            let is_late = Instant::now() >= self.deadline;
            let is_quiet = self.is_quiet();
            // With nowhere to go, they are served here for as long as they are in use.
            let has_taker = self.fleet.peers.peers().iter().any(|peer| peer.has_room && !peer.is_draining);
            if has_taker || is_quiet || is_late {
                let new =
                    self.daemon.engine.to_hand_over().into_iter().filter(|id| taken_up.insert(id.clone()));
                under_way.extend(new.map(|id| self.hand_over(id)));
            }
            if under_way.is_empty() {
                if is_quiet || is_late {
                    return;
                }
                sleep(POLL).await;
            } else if let Ok(Some(Some(id))) = timeout(POLL, under_way.next()).await {
                // It may be started here again, if no peer has room.
                if !is_late {
                    taken_up.remove(&id);
                }
            }
        }
    }

    fn is_quiet(&self) -> bool {
        let fleet = self.fleet;
        !fleet.uses.is_in_use(EVERYTHING)
            && fleet.last_request.lock().elapsed() > QUIET
            && !builder::is_busy(self.daemon, fleet)
    }

    /// Gives the id back unless the sandbox could not be paused.
    async fn hand_over(&self, id: String) -> Option<String> {
        let call = async |work: fn(&Engine, &str) -> Result<Option<String>>| {
            let id = id.clone();
            self.daemon.call(move |engine| work(engine, &id)).await
        };
        let upload = async || {
            let _turn = self.uploading.acquire().await;
            // What fails here fails again below, where it is reported.
            let _ = call(|engine, id| engine.prepare_hand_over(id).map(|()| None)).await;
        };
        let (_hold, _turn) = loop {
            // Uploading ahead is of little use while a long command goes on writing.
            drop(self.fleet.uses.hold(&id, self.deadline).await);
            if Instant::now() < self.deadline {
                upload().await;
            }
            // The turn comes first, so that no request is held for other sandboxes' moves.
            let turn = self.moving.acquire().await;
            if let Ok(hold) = timeout(3 * QUIET, self.fleet.uses.hold(&id, self.deadline)).await {
                break (hold, turn);
            }
        };
        let outcome = call(Engine::hand_over).await;
        match &outcome {
            Ok(Some(peer)) => tracing::info!("sandbox {id} runs on in the daemon {peer}"),
            Ok(None) if self.daemon.engine.project_of(&id).is_none() => return None,
            Ok(None) => tracing::info!("sandbox {id} stays paused for now"),
            Err(error) => tracing::warn!("cannot hand sandbox {id} over: {error}"),
        }
        let label = if matches!(outcome, Ok(Some(_))) { "moved" } else { "paused" };
        self.fleet.hand_overs.get_or_create(&[("outcome", label)]).inc();
        outcome.ok().map(|_| id)
    }
}
