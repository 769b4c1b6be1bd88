//! `GET /files`: streams a file out of the guest.

use std::io;
use std::ops::Range;

use async_compression::Level;
use async_compression::tokio::bufread::GzipEncoder;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::{Details, Reply, TreeOperation};
use futures_util::{StreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::FileType;
use tokio_util::io::{ReaderStream, StreamReader};

use super::filesystem::base_name;
use super::user::FileQuery;
use crate::gateway::agent::{Conversation, Target, reply_in, unexpected};
use crate::http::{Problem, Result, header_text};

pub(super) async fn download(target: Target, uri: Uri, headers: HeaderMap) -> Result<Response> {
    let query = FileQuery::of(&uri, &headers)?;
    let path = query.required_path()?;
    let gzip = wants_gzip(header_text(&headers, header::ACCEPT_ENCODING))?;
    let name = utf8_percent_encode(base_name(path), NON_ALPHANUMERIC);
    let name = format!("attachment; filename*=UTF-8''{name}");

    // No answer has a validator, so none that `If-Range` gives can match.
    let wanted = header_text(&headers, header::RANGE).filter(|_| !headers.contains_key(header::IF_RANGE));
    let mut part = None;
    if let Some(wanted) = wanted {
        let reply = Conversation::ask(&target, query.request(path, TreeOperation::Describe)).await?;
        let Reply::Details(Details { size, mode, .. }) = reply else { return Err(unexpected()) };
        // The kernel's files have contents, but the size 0.
        if size > 0 && FileType::from_raw_mode(mode) == FileType::RegularFile {
            part = parse_range(wanted, size).map(|range| (range, size));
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
    let download = query.request(path, TreeOperation::DownloadFrom { offset: range.start });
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
    const CODINGS: &str = "a file can be sent plain or as gzip";
    let accepted = accepted.unwrap_or_default().to_ascii_lowercase().replace(' ', "");
    let offers = accepted.split(',').map(|offer| match offer.split_once(";q=") {
        Some((coding, weight)) => (coding, weight.parse::<f32>().is_ok_and(|weight| weight > 0.0)),
        None => (offer, true),
    });
    let named = |name| offers.clone().find(|(coding, _)| *coding == name).map(|(_, allowed)| allowed);
    match (named("identity").or(named("*")), named("gzip").or(named("*"))) {
        (Some(false), Some(true)) => Ok(true),
        (Some(false), _) => Err(Problem::new(StatusCode::NOT_ACCEPTABLE, CODINGS)),
        _ => Ok(offers.eq([("gzip", true)])),
    }
}

/// The bytes that a `Range` header asks for in a file of `size` bytes; empty if the file has none of them.
///
/// `None` for several ranges, other units and bad syntax. HTTP lets a server answer those with the whole file.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.trim().split_once('-')?;
    let number = |text: &str| text.parse::<u64>().ok();
    match (first, last) {
        ("", length) => Some(size.saturating_sub(number(length)?)..size),
        (first, "") => Some(number(first)?..size),
        (first, last) => {
            let bounds = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            bounds.map(|(first, last)| first..last.saturating_add(1).min(size))
        }
    }
}
