//! `GET /files`: streams a file out of the guest.

use std::io;

use async_compression::Level;
use async_compression::tokio::bufread::GzipEncoder;
use axum::Extension;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::{Error, Reply, Request, TreeOperation, TreeRequest};
use futures_util::{StreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_util::io::{ReaderStream, StreamReader};

use super::entry;
use super::user::FileQuery;
use crate::e2b::agent::Conversation;
use crate::e2b::problem::{Problem, Result};
use crate::e2b::target::Target;

pub(super) async fn download(
    Extension(target): Extension<Target>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let query = FileQuery::of(&uri, &headers)?;
    let path = query.path.ok_or_else(|| Problem::invalid("the query has no path"))?;
    let gzip = wants_gzip(headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok()))?;
    let name =
        format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(entry::name(&path), NON_ALPHANUMERIC));
    let request = TreeRequest { path, owner: query.username, operation: TreeOperation::Download };
    let mut conversation = target.call(Request::Tree(request)).await?;

    // A failure after the first piece can only cut the body short, which HTTP's chunks make plain.
    let first = piece(&mut conversation).await?;
    let rest = stream::try_unfold(first.is_some().then_some(conversation), |conversation| async move {
        let Some(mut conversation) = conversation else { return Ok(None) };
        let next = piece(&mut conversation).await.map_err(|problem| io::Error::other(problem.message))?;
        io::Result::Ok(next.map(|bytes| (bytes, Some(conversation))))
    });
    let pieces = stream::iter(first.map(Ok)).chain(rest);
    let body = if gzip {
        let encoder = GzipEncoder::with_quality(StreamReader::new(pieces), Level::Fastest);
        Body::from_stream(ReaderStream::with_capacity(encoder, CHUNK))
    } else {
        Body::from_stream(pieces)
    };
    // Never a type that a browser would run: the guest chose these bytes, and the origin is the daemon's.
    let fixed = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::ACCEPT_RANGES, "none"),
        (header::VARY, "accept-encoding"),
    ];
    let encoding = gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    Ok((fixed, encoding, [(header::CONTENT_DISPOSITION, name)], body).into_response())
}

async fn piece(conversation: &mut Conversation) -> Result<Option<Bytes>> {
    loop {
        let frame = conversation.frame().await?;
        match frame.kind {
            Kind::DATA => return Ok(Some(frame.payload.into())),
            Kind::END => return Ok(None),
            Kind::MESSAGE => {
                if let Reply::Failed(failure) = frame.message()? {
                    return Err(Error::from(failure).into());
                }
            }
            _ => {}
        }
    }
}

/// HTTP clients offer several codings unasked, and compressing is slower than a local link. So gzip is used
/// only where it is singled out, as the SDKs' `gzip` option does, or where plain bytes are refused.
fn wants_gzip(accepted: Option<&str>) -> Result<bool> {
    let accepted = accepted.unwrap_or_default().to_ascii_lowercase().replace(' ', "");
    let offers = accepted.split(',').map(|offer| match offer.split_once(";q=") {
        Some((coding, weight)) => (coding, weight.parse::<f32>().is_ok_and(|weight| weight > 0.0)),
        None => (offer, true),
    });
    let named = |name| offers.clone().find(|(coding, _)| *coding == name).map(|(_, allowed)| allowed);
    match (named("identity").or(named("*")), named("gzip").or(named("*"))) {
        (Some(false), Some(true)) => Ok(true),
        (Some(false), _) => {
            Err(Problem::new(StatusCode::NOT_ACCEPTABLE, "a file can be sent plain or as gzip"))
        }
        _ => Ok(offers.eq([("gzip", true)])),
    }
}
