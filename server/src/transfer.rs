//! The routes that stream an export out and an import in, and the client's calls to them.

use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use forkling_engine::{Error, ErrorKind, Holder, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::Client;
use crate::api::{Answer, Daemon, Shared};
use crate::client::path;

/// Beyond this many blocks, an export waits for its client.
const UNSENT_BLOCKS: usize = 8;
const CHUNK: usize = 1 << 20;

pub(crate) fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/sandboxes/{sandbox}/export", get(export))
        .route("/checkpoints/{checkpoint}/export", get(export))
        .route("/imports", post(import))
}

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
async fn export(State(daemon): Shared, Path(source): Path<String>) -> Answer<Response> {
    let (blocks, mut unsent) = mpsc::channel(UNSENT_BLOCKS);
    tokio::task::spawn_blocking(move || {
        let outcome = daemon.engine.export(&source, Outgoing(blocks.clone()));
        outcome.unwrap_or_else(|error| _ = blocks.blocking_send(Err(error)));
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

async fn import(State(daemon): Shared, uri: Uri, body: Body) -> Answer<Json<Holder>> {
    let Query(Import { name }) =
        Query::try_from_uri(&uri).map_err(|error| Error::new(ErrorKind::Invalid, error.body_text()))?;
    let source = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    daemon
        .answer(move |engine| {
            let mut source = BufReader::with_capacity(CHUNK, source);
            // A client that is still sending would get a reset in place of the reason.
            engine
                .import(&mut source, name.as_deref())
                .inspect_err(|_| _ = io::copy(&mut source, &mut io::sink()))
        })
        .await
}

impl Client {
    /// The stream may end early; [`check_export`](forkling_engine::check_export) tells.
    pub fn export(&self, source: &str) -> Result<impl Read + use<>> {
        // In HTTP/1.0 a stream comes without chunks.
        Ok(self.request_in("1.0", "GET", &path(source, "/export")?, "", &[])?.0)
    }

    pub fn import(&self, mut source: impl Read, name: Option<&str>) -> Result<Holder> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(name.map(|name| ("name", name)))
            .finish();
        let mut unreadable = None;
        let send = |stream: &mut dyn Write, head: &[u8]| {
            stream.write_all(head)?;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                if let Err(error) = source.by_ref().take(CHUNK as u64).read_to_end(&mut chunk) {
                    unreadable = Some(Error::failed(format!("cannot read the export: {error}")));
                    return Err(error);
                }
                stream.write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat())?;
                if chunk.is_empty() {
                    return Ok(());
                }
            }
        };
        let answer = self.exchange(
            "1.1",
            "POST",
            &format!("/imports?{query}"),
            "transfer-encoding: chunked\r\n",
            send,
        );
        crate::client::decode(&unreadable.map_or(answer, Err)?.1)
    }
}
