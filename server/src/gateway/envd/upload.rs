//! `POST /files`: streams one file, or a form of many, into the guest.

use std::collections::BTreeMap;
use std::io;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::{Reply, TreeOperation};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::envelope::{broken, read_body};
use super::file_name::file_name;
use super::filesystem::base_name;
use super::list::List;
use super::parts::Parts;
use super::user::FileQuery;
use crate::gateway::agent::{Conversation, Target, unexpected};
use crate::http::{Problem, Result, header_text};

/// Metadata is kept in extended attributes, whose names have a prefix of this length and at most 255 bytes.
const KEY_PREFIX: usize = "user.e2b.".len();
const MAX_KEY: usize = 255 - KEY_PREFIX;
const MAX_METADATA: usize = 4096;

pub(super) async fn upload(target: Target, uri: Uri, headers: HeaderMap, body: Body) -> Result<Response> {
    let query = FileQuery::of(&uri, &headers)?;
    let metadata = metadata(&headers)?;
    let open = |path: &str| {
        Conversation::open(&target, query.request(path, TreeOperation::Upload { metadata: metadata.clone() }))
    };
    let mut body = decode(&headers, body)?;
    let mut written = List::default();
    let content_type = header_text(&headers, header::CONTENT_TYPE).unwrap_or_default();
    match content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "application/octet-stream" => {
            let mut file = open(query.required_path()?).await?;
            while let Some(piece) = body.try_next().await.map_err(broken)? {
                file.send(Kind::DATA, &piece).await?;
            }
            written.push(&finish(file).await?)?;
        }
        "multipart/form-data" => {
            let mut parts = Parts::new(body, content_type)?;
            let mut is_first = true;
            while let Some(mut part) = parts.next().await? {
                let disposition = part.field.headers().get(header::CONTENT_DISPOSITION);
                let name = disposition.and_then(|value| file_name(value.as_bytes()));
                let path = match (&query.path, name.as_deref()) {
                    _ if part.field.name() != Some("file") => Err("every part must be named `file`"),
                    (Some(path), _) if is_first => Ok(path.as_str()),
                    (Some(_), _) => Err("with a path in the query, the form can hold only one file"),
                    (None, Some(name)) if !name.is_empty() => Ok(name),
                    (None, _) => Err("a file needs a path in the query, or a file name"),
                };
                let mut file = open(path.map_err(Problem::invalid)?).await?;
                while let Some(piece) = part.piece().await? {
                    file.send(Kind::DATA, &piece).await?;
                }
                written.push(&finish(file).await?)?;
                is_first = false;
            }
        }
        _ => return Err(unsupported("send application/octet-stream or multipart/form-data")),
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], written.finish()).into_response())
}

fn unsupported(message: &str) -> Problem {
    Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
}

/// The body's plain bytes, in small pieces however well they were compressed.
fn decode(headers: &HeaderMap, body: Body) -> Result<BoxStream<'static, io::Result<Bytes>>> {
    let encoding = headers.get(header::CONTENT_ENCODING).map(|value| value.as_bytes().to_ascii_lowercase());
    match encoding.as_deref() {
        None | Some(b"identity") => Ok(ReaderStream::with_capacity(read_body(body), CHUNK).boxed()),
        Some(b"gzip") => {
            let mut decoder = GzipDecoder::new(read_body(body));
            decoder.multiple_members(true);
            Ok(ReaderStream::with_capacity(decoder, CHUNK).boxed())
        }
        Some(_) => Err(unsupported("an upload can be plain or gzip")),
    }
}

async fn finish(mut file: Conversation) -> Result<Value> {
    file.send(Kind::END, &[]).await?;
    let Reply::Details(details) = file.reply().await? else { return Err(unexpected()) };
    let mut written = json!({ "name": base_name(&details.path), "type": "file", "path": details.path });
    if !details.metadata.is_empty() {
        written["metadata"] = json!(details.metadata);
    }
    Ok(written)
}

fn metadata(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let mut metadata = BTreeMap::new();
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix("x-metadata-") else { continue };
        let value = value.to_str().ok().filter(|value| !value.contains('\t'));
        let (1..=MAX_KEY, Some(value)) = (key.len(), value) else {
            let message =
                format!("metadata needs keys of 1 to {MAX_KEY} bytes, and values in printable ASCII");
            return Err(Problem::invalid(message));
        };
        metadata.entry(key.to_owned()).or_insert_with(|| value.to_owned());
    }
    let size: usize = metadata.iter().map(|(key, value)| KEY_PREFIX + key.len() + value.len()).sum();
    let too_large = || Problem::invalid(format!("a file's metadata can take at most {MAX_METADATA} bytes"));
    ensure!(size <= MAX_METADATA, too_large());
    Ok(metadata)
}
