//! Passes HTTP and WebSocket requests on to a port in the guest.

use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use forkling_engine::State;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tokio::time::sleep;

use super::agent::{Conversation, Target};
use super::tokens::Token;
use crate::api::KEY_HEADER;
use crate::http::{ConnectionPermit, Problem, Result};

/// How long a server that is just starting gets to open its port, and how long in a sandbox that the request woke.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
const OPEN_TIMEOUT_AFTER_WAKING: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(250);

/// `None` if the port stays closed.
async fn dial(target: &Target, port: u16) -> Result<Option<Conversation>> {
    let deadline = Instant::now()
        + if target.info.state == State::Running { OPEN_TIMEOUT } else { OPEN_TIMEOUT_AFTER_WAKING };
    loop {
        let mut conversation = Conversation::open(target, forkling_protocol::Request::Dial { port }).await?;
        match conversation.done().await {
            Err(problem) if problem.status != StatusCode::NOT_FOUND => return Err(problem),
            Err(_) if Instant::now() < deadline => sleep(RETRY).await,
            Err(_) => return Ok(None),
            Ok(()) => return Ok(Some(conversation)),
        }
    }
}

pub(super) async fn forward(target: &Target, port: u16, mut request: Request) -> Result<Response> {
    let running_but = |what: &str| format!("The sandbox is running but {what}: {port}");
    let failed = |what: &str| Problem::new(StatusCode::BAD_GATEWAY, running_but(what));
    let conversation = dial(target, port).await?.ok_or_else(|| failed("port is not open"))?;

    // The guest is not to learn what opens it, or the daemon.
    let headers = request.headers_mut();
    let is_ours = |value: &HeaderValue| {
        let value = value.as_bytes().strip_prefix(b"Bearer ").unwrap_or(value.as_bytes());
        let is_token = |token: Token| token.issuer(&target.daemon, target.id(), value).is_some();
        is_token(Token::Access) || is_token(Token::Traffic) || target.daemon.authenticate(value).is_some()
    };
    for name in [Token::ACCESS_HEADER, Token::TRAFFIC_HEADER, KEY_HEADER, "authorization"] {
        if headers.get_all(name).iter().any(is_ours) {
            headers.remove(name);
        }
    }
    if let Some(mask) = &target.info.settings.traffic.host_mask {
        let host =
            HeaderValue::try_from(mask.replace("${PORT}", &port.to_string())).map_err(Problem::invalid)?;
        if let Some(original) = headers.insert(header::HOST, host) {
            headers.insert("x-forwarded-host", original);
        }
    }

    let from_client = hyper::upgrade::on(&mut request);
    let permit = request.extensions_mut().remove::<ConnectionPermit>();
    let exchange = async {
        let stream = TokioIo::new(conversation.stream);
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    };
    let mut response =
        exchange.await.map_err(|error| failed(&format!("its server failed ({error}) on port")))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let from_guest = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _permit = permit;
            let (client, guest) = tokio::try_join!(from_client, from_guest).ok()?;
            copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await.ok()
        });
    }
    Ok(response.map(Body::new))
}
