//! Routes that turn their HTTP connection into a plain byte stream.

use axum::extract::{Path, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Engine, Error, ErrorKind};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional_with_sizes, sink, split};

use crate::api::TUNNEL_PROTOCOL;
use crate::daemon::Daemon;
use crate::daemon::queue::Lane;
use crate::http::connection::{ConnectionPermit, into_async};
use crate::http::refusal::Answer;

const BUFFER: usize = 64 * 1024;

fn upgrade_of(mut request: Request) -> Result<(OnUpgrade, Option<ConnectionPermit>), Error> {
    let missing = || {
        Error::new(ErrorKind::Invalid, format!("this route needs the header `Upgrade: {TUNNEL_PROTOCOL}`"))
    };
    Ok((request.extensions_mut().remove().ok_or_else(missing)?, request.extensions_mut().remove()))
}

/// Agrees to the upgrade, and then gives `talk` the stream, or `None` if the client has gone.
fn switch<F: Future + Send>(
    (upgrade, permit): (OnUpgrade, Option<ConnectionPermit>),
    talk: impl FnOnce(Option<TokioIo<Upgraded>>) -> F + Send + 'static,
) -> Response {
    tokio::spawn(async move {
        talk(upgrade.await.ok().map(TokioIo::new)).await;
        drop(permit);
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, TUNNEL_PROTOCOL)])
        .into_response()
}

/// With `Upgrade: forkling`, a stream for one operation of the agent's protocol.
#[utoipa::path(get, path = "/agent", responses((status = 101)))]
pub async fn agent(daemon: Daemon, Path(sandbox): Path<String>, request: Request) -> Answer<Response> {
    let upgrade = upgrade_of(request)?;
    let mut guest = into_async(daemon.in_turn(&sandbox, Lane::Change, Engine::connect).await?)?;
    Ok(switch(upgrade, async move |client| {
        copy_bidirectional_with_sizes(&mut client?, &mut guest, BUFFER, BUFFER).await.ok()
    }))
}

/// With `Upgrade: forkling`, the guest's serial port, until either side hangs up.
#[utoipa::path(get, path = "/console", responses((status = 101)))]
pub async fn console(daemon: Daemon, Path(sandbox): Path<String>, request: Request) -> Answer<Response> {
    let upgrade = upgrade_of(request)?;
    let console = daemon.in_turn(&sandbox, Lane::Console, Engine::console).await?;
    let mut port = into_async(console.socket().try_clone().map_err(Error::failed)?)?;
    Ok(switch(upgrade, async move |client| {
        let (mut from_client, mut to_client) = split(client?);
        let (mut from_port, mut to_port) = port.split();
        tokio::select! {
            _ = copy(&mut from_client, &mut to_port) => {}
            _ = copy(&mut from_port, &mut to_client) => {}
        }
        drop(port);
        drop(console);
        to_client.shutdown().await.ok()
    }))
}

/// With `Upgrade: forkling`, a stream that carries nothing.
///
/// When it closes the sandbox is removed, so a client that is killed leaves none behind.
#[utoipa::path(get, path = "/lease", responses((status = 101)))]
pub async fn lease(daemon: Daemon, Path(sandbox): Path<String>, request: Request) -> Answer<Response> {
    let upgrade = upgrade_of(request)?;
    let id = daemon.in_turn(&sandbox, Lane::Inspect, Engine::inspect).await?.id;
    Ok(switch(upgrade, async move |client| {
        if let Some(mut client) = client {
            let _ = copy(&mut client, &mut sink()).await;
        }
        // Usually the client has removed it already.
        daemon.in_turn(id.as_str(), Lane::Remove, Engine::remove).await
    }))
}
