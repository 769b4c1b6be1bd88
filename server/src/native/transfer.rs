//! Routes that carry a stream of bytes: an export, an import, an upload, and the HTTP connection itself once it is upgraded.

use std::io::{self, BufReader, Write};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Request};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Engine, Error, ErrorKind, Holder, ImportOptions, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional_with_sizes, split};
use tokio::sync::mpsc;

use crate::api::{TUNNEL_PROTOCOL, Uploaded};
use crate::daemon::uploads::blocking;
use crate::daemon::{Daemon, Lane};
use crate::http::{Answer, ConnectionPermit, into_async, query};

/// Beyond this many blocks, an export waits for its client.
const UNSENT_BLOCKS: usize = 8;
const CHUNK: usize = 1 << 20;

struct Outgoing(mpsc::Sender<Result<Bytes>>);

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One file with all that it needs.
///
/// A failure after the first byte cuts the answer short, which no reader of the format can miss.
#[utoipa::path(get, path = "/export", responses((status = 200, content_type = "application/octet-stream")))]
pub async fn export(daemon: Daemon, Path(source): Path<String>) -> Answer<Response> {
    daemon.wait_until_free(&source).await?;
    let (blocks, mut unsent) = mpsc::channel(UNSENT_BLOCKS);
    tokio::task::spawn_blocking(move || {
        if let Err(error) = daemon.engine.export(&source, Outgoing(blocks.clone())) {
            let _ = blocks.blocking_send(Err(error));
        }
    });
    let first = unsent.recv().await.ok_or_else(|| Error::failed("the export did not start"))??;
    let rest = stream::poll_fn(move |context| unsent.poll_recv(context));
    let all = stream::iter([Ok(first)]).chain(rest.inspect_err(|error| tracing::warn!("{error}")));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(all)).into_response())
}

/// Takes in an export under a new id.
#[utoipa::path(
    post, path = "/imports",
    params(ImportOptions),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = Holder)),
)]
pub async fn import(daemon: Daemon, uri: Uri, body: Body) -> Answer<Json<Holder>> {
    let options: ImportOptions = query(&uri)?;
    let source = blocking(body);
    let import = move |engine: &Engine| {
        let mut source = BufReader::with_capacity(CHUNK, source);
        let imported = engine.import_with(&mut source, &options);
        if imported.is_err() {
            // A client that is still sending would get a reset in place of the reason.
            let _ = io::copy(&mut source, &mut io::sink());
        }
        imported
    };
    Ok(Json(daemon.call(import).await?))
}

/// Takes a file for a build, which deletes it. One that no build uses goes after a day, or when the daemon stops.
#[utoipa::path(
    post, path = "/uploads",
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = Uploaded)),
)]
pub async fn upload(daemon: Daemon, body: Body) -> Answer<Json<Uploaded>> {
    let (_, path) = daemon.receive(body).await?.keep().map_err(Error::failed)?;
    Ok(Json(Uploaded { path }))
}

const BUFFER: usize = 64 * 1024;

pub(super) fn upgrade_of(mut request: Request) -> Result<(OnUpgrade, Option<ConnectionPermit>), Error> {
    let needed = || format!("this route needs the header `Upgrade: {TUNNEL_PROTOCOL}`");
    let missing = || Error::new(ErrorKind::Invalid, needed());
    Ok((request.extensions_mut().remove().ok_or_else(missing)?, request.extensions_mut().remove()))
}

/// Agrees to the upgrade, and then gives `talk` the stream, or `None` if the client has gone.
pub(super) fn switch<F: Future + Send>(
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
