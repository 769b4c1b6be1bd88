//! The log of events. Webhooks have E2B's routes.

use std::time::Duration;

use axum::Json;
use axum::http::Uri;
use forkling_engine::{EventInfo, EventOptions};
use tokio::time::{Instant, sleep, sleep_until};

use crate::daemon::Daemon;
use crate::http::{Answer, query};

/// How often a daemon of a fleet looks for the events of others.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// The project's events, oldest first. To follow them, ask again with the last one's `sequence` and a wait.
#[utoipa::path(get, path = "/events", params(EventOptions), responses((status = 200, body = [EventInfo])))]
pub async fn list(daemon: Daemon, uri: Uri) -> Answer<Json<Vec<EventInfo>>> {
    let mut options: EventOptions = query(&uri)?;
    options.check()?;
    // The wait is here, where it holds no thread.
    let deadline = Instant::now() + Duration::from_millis(std::mem::take(&mut options.wait_ms));
    if daemon.fleet.is_some() {
        let options = options.clone();
        daemon.call(move |engine| engine.gather_events(&options)).await?;
    }
    let (mut logged, mut is_shut) = (daemon.logged.subscribe(), daemon.door.is_shut.subscribe());
    loop {
        let options = options.clone();
        let events = daemon.call(move |engine| engine.events(&options)).await?;
        let has_news = events.is_empty()
            && tokio::select! {
                biased;
                () = sleep_until(deadline) => false,
                _ = is_shut.wait_for(|is_shut| *is_shut) => false,
                () = sleep(LOOK_EVERY), if daemon.fleet.is_some() => daemon.key_by_id(&daemon.caller.id).is_some(),
                _ = logged.changed(), if daemon.fleet.is_none() => daemon.key_by_id(&daemon.caller.id).is_some(),
            };
        if !has_news {
            return Ok(Json(events));
        }
    }
}
