//! The web page's files, and the routes that only it needs. Its source is in `ui/`.

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use forkling_engine::{Engine, Error, ErrorKind, KeyInfo};
use futures_util::{SinkExt, StreamExt};
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::io::ReaderStream;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::TUNNEL_PROTOCOL;
use crate::daemon::tickets::Session;
use crate::daemon::{Daemon, Lane};
use crate::http::{Answer, ConnectionPermit, Refusal, into_async, offered_key, parse};

static FILES: Dir<'_> = include_dir!("$OUT_DIR/page");
/// The page sends a frame of the agent's protocol in each.
const MAX_MESSAGE: usize = 5 << 20;

/// They hold no data, and so need no key.
pub(crate) fn files() -> Router<Daemon> {
    Router::new()
        .route("/ui", get(async || Redirect::temporary("/ui/")))
        .route("/ui/", get(async |daemon| file(daemon, Path("index.html".into())).await))
        .route("/ui/{name}", get(file))
}

async fn file(daemon: Daemon, Path(name): Path<String>) -> Response {
    let Some(file) = FILES.get_file(&name) else { return StatusCode::NOT_FOUND.into_response() };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    // The terminal styles its rows inline. Frames are sandboxes' previews, each of which has an origin of its own.
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; \
         connect-src 'self'; frame-src http://*.{domain} https://*.{domain}; frame-ancestors 'none'; \
         base-uri 'none'; form-action 'none'",
        domain = daemon.status.domain
    );
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, &policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, [("cross-origin-opener-policy", "same-origin")], file.contents()).into_response()
}

/// The routes that need no key.
pub(crate) fn routes() -> OpenApiRouter<Daemon> {
    OpenApiRouter::new().routes(routes!(redeem))
}

/// Makes a ticket, which gives one browser the caller's key and project within five minutes.
#[utoipa::path(post, path = "/tickets", responses((status = 200, body = String, content_type = "application/json")))]
pub async fn ticket(daemon: Daemon, headers: HeaderMap) -> Json<String> {
    let key = String::from_utf8_lossy(&offered_key(&headers).unwrap_or_default()).into_owned();
    Json(daemon.tickets.issue(Session { key, project: daemon.engine.project().to_string() }))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Redemption {
    ticket: String,
}

/// Takes a ticket back, and gives what it stands for.
#[utoipa::path(
    post, path = "/forkling/v1/sessions", security(),
    request_body = Redemption,
    responses((status = 200, body = Session)),
)]
async fn redeem(daemon: Daemon, body: Bytes) -> Answer<Json<Session>> {
    let Redemption { ticket } = parse(&body)?;
    let spent =
        Error::new(ErrorKind::Invalid, "that link was used, or has expired; run `forkling ui` for another");
    daemon.tickets.redeem(&ticket).map(Json).ok_or(Refusal(StatusCode::UNAUTHORIZED, spent))
}

/// Describes the key that asks.
#[utoipa::path(get, path = "/caller", responses((status = 200, body = KeyInfo)))]
pub async fn caller(daemon: Daemon) -> Json<KeyInfo> {
    Json(KeyInfo::clone(&daemon.caller))
}

/// The same as `/agent`, in the binary messages of a WebSocket. It resumes only a sandbox that has an idle time.
///
/// A browser offers the protocols `forkling`, `key.KEY` with the key in base64url, and if need be `project.NAME`.
#[utoipa::path(get, path = "/agent/websocket", responses((status = 101)))]
pub async fn agent(
    daemon: Daemon,
    Path(sandbox): Path<String>,
    permit: Option<Extension<ConnectionPermit>>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Answer<Response> {
    let upgrade = match upgrade {
        Ok(upgrade) => upgrade.protocols([TUNNEL_PROTOCOL]).max_message_size(MAX_MESSAGE),
        Err(rejection) => {
            daemon.in_turn(&sandbox, Lane::Inspect, Engine::inspect).await?;
            return Err(Error::new(ErrorKind::Invalid, rejection.body_text()).into());
        }
    };
    let guest = into_async(
        daemon.in_turn(&sandbox, Lane::Change, |engine, id| engine.connect_with(id, false)).await?,
    )?;
    Ok(upgrade.on_upgrade(async move |client| {
        relay(client, guest).await;
        drop(permit);
    }))
}

async fn relay(client: WebSocket, mut guest: UnixStream) {
    let (mut to_client, mut from_client) = client.split();
    let (from_guest, mut to_guest) = guest.split();
    let inwards = async {
        while let Some(Ok(message)) = from_client.next().await {
            // If the guest has hung up, what it said last is still to be passed on.
            if let Message::Binary(bytes) = message {
                let _ = to_guest.write_all(&bytes).await;
            }
        }
    };
    let outwards = async {
        let mut chunks = ReaderStream::with_capacity(from_guest, 64 << 10);
        while let Some(Ok(bytes)) = chunks.next().await
            && to_client.send(Message::Binary(bytes)).await.is_ok()
        {}
        let _ = to_client.close().await;
        // Closing on the client's unread receipts would reset the connection, and could lose the last messages.
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    };
    tokio::select! {
        () = inwards => {}
        () = outwards => {}
    }
}
