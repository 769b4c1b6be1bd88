//! Secrets. No answer has a value.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use forkling_engine::{Engine, SecretInfo, SecretOptions};

use crate::daemon::Daemon;
use crate::http::{Answer, parse};

/// A random placeholder is as good as the secret in a sandbox, so a read-only key gets none.
fn shown(daemon: &Daemon, mut info: SecretInfo) -> SecretInfo {
    if !daemon.may_write() {
        info.placeholder.clear();
    }
    info
}

/// Lists secrets.
#[utoipa::path(get, path = "/secrets", responses((status = 200, body = [SecretInfo])))]
pub async fn list(daemon: Daemon) -> Json<Vec<SecretInfo>> {
    Json(daemon.engine.secrets().into_iter().map(|info| shown(&daemon, info)).collect())
}

/// Describes a secret.
#[utoipa::path(get, path = "/secrets/{id}", responses((status = 200, body = SecretInfo)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<SecretInfo>> {
    Ok(Json(shown(&daemon, daemon.engine.secret(&id)?)))
}

/// Makes a secret, or gives it its next value.
#[utoipa::path(put, path = "/secrets/{id}", request_body = SecretOptions, responses((status = 200, body = SecretInfo)))]
pub async fn put(daemon: Daemon, Path(name): Path<String>, body: Bytes) -> Answer<Json<SecretInfo>> {
    let options = parse(&body)?;
    let put = move |engine: &Engine| match engine.secret(&name) {
        Ok(_) => engine.update_secret(&name, options),
        Err(_) => engine.create_secret(&name, options),
    };
    Ok(Json(daemon.call(put).await?))
}

/// Deletes a secret.
#[utoipa::path(delete, path = "/secrets/{id}", responses((status = 200)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<()>> {
    Ok(Json(daemon.call(move |engine| engine.remove_secret(&id)).await?))
}
