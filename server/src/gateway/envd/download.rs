//! `GET /files`: streams a file out of the guest.

use std::io;

use async_compression::Level;
use async_compression::tokio::bufread::GzipEncoder;
use axum::Extension;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::{Details, Reply, Request, TreeOperation, TreeRequest};
use futures_util::{StreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::FileType;
use tokio_util::io::{ReaderStream, StreamReader};

use super::user::FileQuery;
use super::{entry, range};
use crate::gateway::agent::{Conversation, reply_in, unexpected};
use crate::gateway::target::Target;
use crate::http::problem::{Problem, Result};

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
    let request = |operation| {
        Request::Tree(TreeRequest { path: path.clone(), owner: query.username.clone(), operation })
    };

    // No answer has a validator, so none that `If-Range` gives can match.
    let wanted = headers.get(header::RANGE).filter(|_| !headers.contains_key(header::IF_RANGE));
    let mut part = None;
    if let Some(wanted) = wanted.and_then(|value| value.to_str().ok()) {
        let reply = Conversation::ask(&target, request(TreeOperation::Describe)).await?;
        let Reply::Details(Details { size, mode, .. }) = reply else { return Err(unexpected()) };
        // The kernel's files have contents, but the size 0.
        if size > 0 && FileType::from_raw_mode(mode) == FileType::RegularFile {
            part = range::parse(wanted, size).map(|range| (range, size));
        }
    }
    let (status, content_range, range) = match part {
        None => (StatusCode::OK, None, 0..u64::MAX),
        Some((range, size)) if range.is_empty() => {
            let problem =
                Problem::new(StatusCode::RANGE_NOT_SATISFIABLE, format!("the file has {size} bytes"));
            return Ok(([(header::CONTENT_RANGE, format!("bytes */{size}"))], problem).into_response());
        }
        Some((range, size)) => {
            let text = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            (StatusCode::PARTIAL_CONTENT, Some([(header::CONTENT_RANGE, text)]), range)
        }
    };
    let gzip = gzip && content_range.is_none();

    // A failure after the first piece can only cut the body short, which HTTP's chunks make plain.
    let download = request(TreeOperation::DownloadFrom { offset: range.start });
    let conversation = Conversation::open(&target, download).await?;
    let mut reader = Reader { conversation, to_pass: range.end - range.start };
    let first = reader.next().await?;
    let rest = stream::try_unfold(first.is_some().then_some(reader), |reader| async move {
        let Some(mut reader) = reader else { return Ok(None) };
        let next = reader.next().await.map_err(|problem| io::Error::other(problem.message))?;
        io::Result::Ok(next.map(|bytes| (bytes, Some(reader))))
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
        (header::ACCEPT_RANGES, "bytes"),
        (header::VARY, "accept-encoding"),
    ];
    let encoding = gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    Ok((status, fixed, encoding, content_range, [(header::CONTENT_DISPOSITION, name)], body).into_response())
}

/// Passes on the first so many of the bytes that the agent sends.
struct Reader {
    conversation: Conversation,
    to_pass: u64,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.to_pass > 0 {
            let mut frame = self.conversation.frame().await?;
            match frame.kind {
                Kind::DATA => {
                    frame.payload.truncate(usize::try_from(self.to_pass).unwrap_or(usize::MAX));
                    self.to_pass -= frame.payload.len() as u64;
                    return Ok(Some(frame.payload.into()));
                }
                Kind::END => break,
                // Of the replies, only a failure matters.
                _ => drop(reply_in(&frame)?),
            }
        }
        Ok(None)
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
