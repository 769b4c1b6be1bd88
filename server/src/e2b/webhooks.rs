//! Webhooks, at E2B's paths.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use forkling_engine::{WebhookInfo, WebhookOptions};

use crate::daemon::Daemon;
use crate::http::{Answer, parse};

/// Lists webhooks.
#[utoipa::path(get, path = "/events/webhooks", responses((status = 200, body = [WebhookInfo])))]
pub async fn list(daemon: Daemon) -> Json<Vec<WebhookInfo>> {
    Json(daemon.engine.webhooks())
}

/// Has the project's later events posted to an address.
#[utoipa::path(post, path = "/events/webhooks", request_body = WebhookOptions, responses((status = 201, body = WebhookInfo)))]
pub async fn create(daemon: Daemon, body: Bytes) -> Answer<(StatusCode, Json<WebhookInfo>)> {
    let options = parse(&body)?;
    Ok((StatusCode::CREATED, Json(daemon.call(move |engine| engine.create_webhook(options)).await?)))
}

/// Describes a webhook.
#[utoipa::path(get, path = "/events/webhooks/{id}", responses((status = 200, body = WebhookInfo)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<WebhookInfo>> {
    Ok(Json(daemon.engine.webhook(&id)?))
}

/// Changes a webhook.
#[utoipa::path(patch, path = "/events/webhooks/{id}", request_body = WebhookOptions, responses((status = 200, body = WebhookInfo)))]
pub async fn update(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Answer<Json<WebhookInfo>> {
    let options = parse(&body)?;
    Ok(Json(daemon.call(move |engine| engine.update_webhook(&id, options)).await?))
}

/// Removes a webhook.
#[utoipa::path(delete, path = "/events/webhooks/{id}", responses((status = 200)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>) -> Answer<Json<()>> {
    Ok(Json(daemon.call(move |engine| engine.remove_webhook(&id)).await?))
}
