//! The archives of COPY steps. The SDKs put each to a signed link, without the key.

use std::fs;
use std::io::{BufWriter, Write};
use std::time::Instant;

use axum::body::Body;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::routing::put;
use axum::{Extension, Json, Router};
use forkling_engine::{Error, format_size};
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::task::block_in_place;

use super::builds::{SharedBuilds, TIME_TO_START, upload_path};
use crate::daemon::Daemon;
use crate::http::connection::ConnectionPermit;
use crate::http::parse::query;
use crate::http::problem::{Problem, Result};

const MAX_BYTES: u64 = 10 << 30;

pub(crate) fn routes() -> Router<Daemon> {
    Router::new().route("/template-files/{hash}", put(upload))
}

fn token(daemon: &Daemon, hash: &str, expires: i64) -> String {
    let key = blake3::derive_key("forkling 2026 template upload link", daemon.key.as_bytes());
    blake3::keyed_hash(&key, format!("{hash}:{expires}").as_bytes()).to_string()
}

/// A signed link to PUT a COPY step's archive to, without the key.
///
/// An archive is kept only for its build, so none is ever present.
#[utoipa::path(get, path = "/templates/{id}/files/{hash}", responses((status = 201, body = Object)))]
pub async fn link(
    daemon: Daemon,
    Path((name, hash)): Path<(String, String)>,
    builds: SharedBuilds,
    Extension(permit): Extension<ConnectionPermit>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    upload_path(&daemon.home, &hash)?;
    if !builds.has_unfinished(&name) {
        return Err(Problem::not_found(format!("no build of {name:?} is waiting for files")));
    }
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let host = text(header::HOST.as_str()).ok_or_else(|| Problem::invalid("the request has no Host"))?;
    let scheme = if permit.has_tls || text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let expires = Timestamp::now().as_second() + TIME_TO_START.as_secs().cast_signed();
    let url = format!(
        "{scheme}://{host}/template-files/{hash}?expires={expires}&token={}",
        token(&daemon, &hash, expires)
    );
    Ok((StatusCode::CREATED, Json(json!({ "present": false, "url": url }))))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Signature {
    expires: i64,
    token: String,
}

async fn upload(
    daemon: Daemon,
    builds: SharedBuilds,
    Path(hash): Path<String>,
    uri: Uri,
    body: Body,
) -> Result<StatusCode> {
    let Signature { expires, token: offered } = query(&uri)?;
    let is_signed = bool::from(offered.as_bytes().ct_eq(token(&daemon, &hash, expires).as_bytes()));
    if !is_signed || expires < Timestamp::now().as_second() {
        return Err(Problem::unauthorized("the upload link is wrong or has expired"));
    }
    let path = upload_path(&daemon.home, &hash)?;
    let folder = daemon.home.incoming();
    let failed = |error| Error::on_file("write in", &folder)(error);
    let file = block_in_place(|| {
        fs::create_dir_all(&folder).and_then(|()| tempfile::NamedTempFile::new_in(&folder))
    });
    let mut file = BufWriter::with_capacity(1 << 20, file.map_err(failed)?);
    let mut chunks = body.into_data_stream();
    let mut size = 0;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(Problem::invalid)?;
        size += chunk.len() as u64;
        if size > MAX_BYTES {
            let message = format!("an upload may take {}", format_size(MAX_BYTES));
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        block_in_place(|| file.write_all(&chunk)).map_err(failed)?;
    }
    let keep = || {
        let file = file.into_inner()?;
        let mut uploads = builds.uploads.lock();
        file.persist(&path)?;
        uploads.insert(path, Instant::now());
        Ok(StatusCode::OK)
    };
    Ok(block_in_place(keep).map_err(failed)?)
}
