//! Streams an export out and an import in.

use std::io::{self, BufReader, Write};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Engine, Error, Holder, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::daemon::Shared;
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

/// A failure after the first byte cuts the answer short, which no reader of the format can miss.
pub(super) async fn export(State(daemon): Shared, Path(source): Path<String>) -> Answer<Response> {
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Import {
    name: Option<String>,
}

pub(super) async fn import(State(daemon): Shared, uri: Uri, body: Body) -> Answer<Json<Holder>> {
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
