//! Routes that turn their HTTP connection into a plain byte stream.

use std::io;
use std::os::unix::net::UnixStream;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Error, ErrorKind};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional_with_sizes, sink, split};

use crate::api::{Answer, Shared};
use crate::listener::Seat;

pub(crate) const PROTOCOL: &str = "forkling";
const BUFFER: usize = 64 * 1024;

fn upgrade_of(mut request: Request) -> Result<(OnUpgrade, Option<Seat>), Error> {
    let missing =
        || Error::new(ErrorKind::Invalid, format!("this route needs the header `Upgrade: {PROTOCOL}`"));
    Ok((request.extensions_mut().remove().ok_or_else(missing)?, request.extensions_mut().remove()))
}

/// Agrees to the upgrade, and then gives `talk` the stream, or `None` if the client has gone.
fn switch<F: Future + Send>(
    (upgrade, seat): (OnUpgrade, Option<Seat>),
    talk: impl FnOnce(Option<TokioIo<Upgraded>>) -> F + Send + 'static,
) -> Response {
    tokio::spawn(async move { drop((talk(upgrade.await.ok().map(TokioIo::new)).await, seat)) });
    (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)])
        .into_response()
}

pub(crate) fn asynchronous(stream: io::Result<UnixStream>) -> Result<tokio::net::UnixStream, Error> {
    let stream = stream.and_then(|stream| stream.set_nonblocking(true).map(|()| stream));
    stream.and_then(tokio::net::UnixStream::from_std).map_err(Error::failed)
}

/// One operation of the agent's protocol.
pub(crate) async fn agent(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    request: Request,
) -> Answer<Response> {
    let upgrade = upgrade_of(request)?;
    let guest = asynchronous(Ok(daemon.call(move |engine| engine.connect(&sandbox)).await?))?;
    Ok(switch(upgrade, async move |client| {
        let mut guest = guest;
        copy_bidirectional_with_sizes(&mut client?, &mut guest, BUFFER, BUFFER).await.ok()
    }))
}

/// The guest's serial port, until either side hangs up.
pub(crate) async fn console(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    request: Request,
) -> Answer<Response> {
    let upgrade = upgrade_of(request)?;
    let console = daemon.call(move |engine| engine.console(&sandbox)).await?;
    let mut port = asynchronous(console.socket().try_clone())?;
    Ok(switch(upgrade, async move |client| {
        let ((mut from_client, mut to_client), (mut from_port, mut to_port)) = (split(client?), port.split());
        tokio::select! {
            _ = copy(&mut from_client, &mut to_port) => {}
            _ = copy(&mut from_port, &mut to_client) => {}
        }
        drop((port, console));
        to_client.shutdown().await.ok()
    }))
}

/// Carries nothing. When it closes the sandbox is removed, so a client that is killed leaves none behind.
pub(crate) async fn lease(
    State(daemon): Shared,
    Path(sandbox): Path<String>,
    request: Request,
) -> Answer<Response> {
    let upgrade = upgrade_of(request)?;
    let id = daemon.call(move |engine| engine.inspect(&sandbox)).await?.id;
    Ok(switch(upgrade, async move |client| {
        if let Some(mut client) = client {
            let _ = copy(&mut client, &mut sink()).await;
        }
        // Usually the client has removed it already.
        daemon.call(move |engine| engine.remove(id.as_str())).await
    }))
}
