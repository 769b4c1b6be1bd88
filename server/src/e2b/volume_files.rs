//! A volume's files, with no sandbox. Paths are below `/volumecontent/{id}`.

use std::io::{self, BufReader, Read, Seek};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use forkling_engine::volume::{Description, Errno, Files, Permissions};
use forkling_engine::{Engine, Error};
use futures_util::stream;
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use crate::api::{FileKind, VolumeFile};
use crate::daemon::Daemon;
use crate::daemon::uploads::blocking;
use crate::http::{Problem, Result, parse, query};

const CHUNK: usize = 256 << 10;
const MAX_DEPTH: usize = 10;
/// The account `user`, for a file that belongs to whoever asks.
const USUAL_ID: u32 = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Location {
    path: String,
    /// For a listing: how many levels, up to 10.
    depth: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Creation {
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    /// Makes the folders above it, and takes what is there already.
    force: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Ownership {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

fn refusal(path: &str, error: Errno) -> Problem {
    let (status, why) = match error {
        Errno::NOENT => (StatusCode::NOT_FOUND, "it does not exist"),
        Errno::EXIST => (StatusCode::CONFLICT, "it exists"),
        Errno::ISDIR => (StatusCode::CONFLICT, "it is a folder"),
        Errno::NOTEMPTY => (StatusCode::CONFLICT, "a sandbox is still adding to it"),
        Errno::NOTDIR => (StatusCode::BAD_REQUEST, "a file stands where a folder must be"),
        Errno::LOOP => (StatusCode::BAD_REQUEST, "it leads through a link, which only a sandbox follows"),
        Errno::INVAL | Errno::NAMETOOLONG => {
            (StatusCode::BAD_REQUEST, "that is the top folder, or no valid path")
        }
        Errno::TOOBIG => (StatusCode::BAD_REQUEST, "it has over 100,000 entries; list fewer levels"),
        Errno::NOSPC => (StatusCode::INSUFFICIENT_STORAGE, "the volume is full"),
        other => return Problem::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{path:?}: {other}")),
    };
    Problem::new(status, format!("{path:?}: {why}"))
}

async fn with_files<T: Send + 'static>(
    daemon: &Daemon,
    (volume, path): (String, String),
    work: impl FnOnce(Files, &str) -> Result<T, Errno> + Send + 'static,
) -> Result<T> {
    let call = move |engine: &Engine| {
        Ok(work(engine.volume_files(&volume)?, &path).map_err(|error| refusal(&path, error)))
    };
    daemon.call(call).await?
}

fn described(Description { path, attributes, target, .. }: Description) -> VolumeFile {
    let time =
        |(seconds, nanos): (i64, u32)| Timestamp::new(seconds, nanos.cast_signed()).unwrap_or_default();
    let [atime, mtime, ctime] = attributes.times.map(|it| format!("{:.6}", time(it)));
    let kind = match attributes.mode & 0o170_000 {
        0o100_000 => FileKind::File,
        0o040_000 => FileKind::Directory,
        0o120_000 => FileKind::Symlink,
        _ => FileKind::Unknown,
    };
    let (uid, gid) = attributes.owner.map_or((USUAL_ID, USUAL_ID), |owner| (owner.uid, owner.gid));
    let name = path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/").to_owned();
    VolumeFile {
        name,
        kind,
        path,
        size: attributes.size,
        mode: attributes.mode & 0o7777,
        uid,
        gid,
        atime,
        mtime,
        ctime,
        target,
    }
}

/// Describes a file or a folder.
#[utoipa::path(get, path = "/path", params(Location), responses((status = 200, body = VolumeFile)))]
pub async fn describe(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Result<Json<VolumeFile>> {
    let Location { path, .. } = query(&uri)?;
    Ok(Json(described(with_files(&daemon, (id, path), |files, path| files.describe(path)).await?)))
}

/// Changes its owner or mode.
#[utoipa::path(patch, path = "/path", params(Location), request_body = Ownership, responses((status = 200, body = VolumeFile)))]
pub async fn update(
    daemon: Daemon,
    Path(id): Path<String>,
    uri: Uri,
    body: Bytes,
) -> Result<Json<VolumeFile>> {
    let (Location { path, .. }, Ownership { uid, gid, mode }) = (query(&uri)?, parse(&body)?);
    let update = move |files: Files, path: &str| files.set_permissions(path, Permissions { uid, gid, mode });
    Ok(Json(described(with_files(&daemon, (id, path), update).await?)))
}

/// Removes it, with all that is in it.
#[utoipa::path(delete, path = "/path", params(Location), responses((status = 204)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Result<StatusCode> {
    let Location { path, .. } = query(&uri)?;
    with_files(&daemon, (id, path), |files, path| files.remove(path)).await.map(|()| StatusCode::NO_CONTENT)
}

/// Lists a folder.
#[utoipa::path(get, path = "/dir", params(Location), responses((status = 200, body = [VolumeFile])))]
pub async fn list(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Result<Json<Vec<VolumeFile>>> {
    let Location { path, depth } = query(&uri)?;
    let depth = depth.unwrap_or(1);
    ensure!(depth <= MAX_DEPTH, Problem::invalid(format!("depth must be at most {MAX_DEPTH}")));
    let found = with_files(&daemon, (id, path), move |files, path| files.list(path, depth)).await?;
    Ok(Json(found.into_iter().map(described).collect()))
}

/// Makes a folder.
#[utoipa::path(post, path = "/dir", params(Creation), responses((status = 201, body = VolumeFile)))]
pub async fn make_folder(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Result<impl IntoResponse> {
    let Creation { path, uid, gid, mode, force } = query(&uri)?;
    let make = move |files: Files, path: &str| {
        files.make_folder(path, Permissions { uid, gid, mode }, force == Some(true))
    };
    Ok((StatusCode::CREATED, Json(described(with_files(&daemon, (id, path), make).await?))))
}

/// Downloads a file, as long as it was when the request came.
#[utoipa::path(get, path = "/file", params(Location), responses((status = 200, content_type = "application/octet-stream")))]
pub async fn read(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Result<impl IntoResponse> {
    let Location { path, .. } = query(&uri)?;
    let mut file = with_files(&daemon, (id, path), |files, path| files.read(path)).await?;
    let len =
        file.seek(io::SeekFrom::End(0)).and_then(|len| file.rewind().map(|()| len)).map_err(Error::failed)?;
    let chunks = stream::try_unfold(file.take(len), async |mut file| {
        let next = move || {
            let mut chunk = Vec::with_capacity(CHUNK);
            let len = file.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)?;
            io::Result::Ok((len > 0).then_some((chunk, file)))
        };
        tokio::task::spawn_blocking(next).await?
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, len.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)))
}

/// Uploads a file. It appears only once it is whole and durable.
#[utoipa::path(
    put, path = "/file",
    params(Creation),
    request_body(content_type = "application/octet-stream"),
    responses((status = 201, body = VolumeFile)),
)]
pub async fn write(
    daemon: Daemon,
    Path(id): Path<String>,
    uri: Uri,
    body: Body,
) -> Result<impl IntoResponse> {
    let Creation { path, uid, gid, mode, force } = query(&uri)?;
    let mut body = BufReader::with_capacity(CHUNK, blocking(body));
    let write = move |files: Files, path: &str| {
        let written =
            files.write(path, Permissions { uid, gid, mode }, force == Some(true)).and_then(|mut upload| {
                io::copy(&mut body, &mut upload)
                    .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
                upload.finish()
            });
        // A client that is still sending would get a reset in place of the reason.
        written.inspect_err(|_| _ = io::copy(&mut body, &mut io::sink()))
    };
    Ok((StatusCode::CREATED, Json(described(with_files(&daemon, (id, path), write).await?))))
}
