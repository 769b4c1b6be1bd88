//! A stream whose end removes a sandbox or a checkpoint, so that a client that is killed leaves none behind.

use std::time::Duration;

use axum::extract::{Path, Request};
use axum::response::Response;
use forkling_engine::{Engine, Error, ErrorKind};
use serde::Deserialize;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::time::{sleep, timeout};
use utoipa::IntoParams;

use super::transfer::{switch, upgrade_of};
use crate::daemon::uses::Use;
use crate::daemon::{Daemon, Lane};
use crate::fleet::control::is_leased_at_a_peer;
use crate::http::{Answer, Refusal, query};

const KEEP_ALIVE: Duration = Duration::from_secs(20);
const MAX_GRACE_SECONDS: u64 = 300;
const REMOVAL_TRIES: usize = 6;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct LeaseQuery {
    /// Seconds in which a client whose stream was cut can open another, at any daemon of a fleet.
    #[param(maximum = 300)]
    grace: Option<u64>,
}

/// With `Upgrade: forkling`, a stream that carries only a line break every 20 seconds.
///
/// When its last such stream closes, the sandbox or checkpoint is removed.
#[utoipa::path(get, path = "/lease", params(LeaseQuery), responses((status = 101)))]
pub async fn lease(daemon: Daemon, Path(sandbox): Path<String>, request: Request) -> Answer<Response> {
    let grace = query::<LeaseQuery>(request.uri())?.grace.unwrap_or(0);
    ensure!(
        grace <= MAX_GRACE_SECONDS,
        Error::new(ErrorKind::Invalid, format!("grace is at most {MAX_GRACE_SECONDS} seconds"))
    );
    let upgrade = upgrade_of(request)?;
    let id = daemon.in_turn(&sandbox, Lane::Inspect, Engine::id_of).await?;
    let held = daemon.leases.enter(&id).await;
    Ok(switch(upgrade, async move |client| {
        if let Some(mut client) = client {
            // A proxy would close a connection that stays silent, and so end the lease.
            while timeout(KEEP_ALIVE, copy(&mut client, &mut sink())).await.is_err()
                && client.write_all(b"\n").await.is_ok()
            {}
        }
        // In a task of its own, which does not count as a connection.
        tokio::spawn(end(daemon, id, held, Duration::from_secs(grace)));
    }))
}

async fn end(daemon: Daemon, id: String, held: Use, grace: Duration) {
    sleep(grace).await;
    // It lets go before it asks, so two that end together do not leave the removal to each other.
    drop(held);
    let remove_unless_leased = async || -> Answer<()> {
        // Usually the client has removed it already, and no peer need be asked.
        daemon.in_turn(&id, Lane::Inspect, Engine::id_of).await?;
        if daemon.leases.is_in_use(&id) || is_leased_at_a_peer(&daemon, &id).await? {
            return Ok(());
        }
        daemon.in_turn(&id, Lane::Remove, Engine::remove).await
    };
    for _ in 0..REMOVAL_TRIES {
        match remove_unless_leased().await {
            Err(Refusal(_, error)) if error.kind() != ErrorKind::NotFound => sleep(KEEP_ALIVE).await,
            _ => break,
        }
    }
}
