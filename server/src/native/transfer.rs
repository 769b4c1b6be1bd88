//! Streams an export out and an import in.

use std::io::{self, BufReader, Write};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Engine, Error, Holder, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;

use crate::daemon::Daemon;
use crate::http::parse::query;
use crate::http::refusal::Answer;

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

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Import {
    name: Option<String>,
}

/// Takes in an export under a new id.
#[utoipa::path(
    post, path = "/imports",
    params(Import),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = Holder)),
)]
pub async fn import(daemon: Daemon, uri: Uri, body: Body) -> Answer<Json<Holder>> {
    let Import { name } = query(&uri)?;
    let source = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    let import = move |engine: &Engine| {
        let mut source = BufReader::with_capacity(CHUNK, source);
        let imported = engine.import(&mut source, name.as_deref());
        if imported.is_err() {
            // A client that is still sending would get a reset in place of the reason.
            let _ = io::copy(&mut source, &mut io::sink());
        }
        imported
    };
    Ok(Json(daemon.call(import).await?))
}
