//! The daemon's one port: plain HTTP and TLS side by side, with a limit on connections.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::tls::Tls;
use crate::api::Socket;
use crate::http::ConnectionPermit;

/// For a request's head, and between requests. The SDKs let their idle connections go after five minutes.
const IDLE: Duration = Duration::from_secs(600);
/// For a new connection's first byte, and for its handshake.
const OPENING: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 0x16;
const TOO_MANY: &str = "the daemon has too many connections";
const WANTS_TLS: &str = "this daemon wants HTTPS from other machines";

/// A refusal may leave the request's body unread, and then the connection cannot go on. The client is told,
/// or it would send its next request into a connection that is closing.
pub(crate) async fn close_after_refusal(request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = next.run(request).await;
    if has_body && response.status().as_u16() >= 400 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

#[derive(Clone)]
pub(crate) struct Service {
    pub router: Router,
    pub tls: Tls,
    /// The address under which the real machine's own programs appear, on the emulated host.
    pub gateway: Option<IpAddr>,
    /// Follows the daemon's door.
    pub is_shut: watch::Receiver<bool>,
}

impl Service {
    pub async fn accept(mut self, listener: TcpListener, permits: Arc<Semaphore>) {
        while self.is_shut.wait_for(|is_shut| !is_shut).await.is_ok() {
            let accepted = tokio::select! {
                biased;
                _ = self.is_shut.wait_for(|is_shut| *is_shut) => continue,
                accepted = listener.accept() => accepted,
            };
            match (accepted, permits.clone().try_acquire_owned()) {
                (Ok((stream, peer)), Ok(permit)) => {
                    let permit = ConnectionPermit { _permit: permit.into(), has_tls: false };
                    tokio::spawn(self.clone().open(stream, peer, permit));
                }
                (Ok((stream, _)), Err(_)) => _ = stream.try_write(&refusal(503, TOO_MANY)),
                // Out of descriptors, which passes.
                (Err(_), _) => sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn open(self, mut stream: TcpStream, peer: SocketAddr, mut permit: ConnectionPermit) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let mut first = [0];
        timeout(OPENING, stream.peek(&mut first)).await.ok()?.ok()?;
        let peer = peer.ip().to_canonical();
        let is_local = peer.is_loopback()
            || Some(peer) == self.gateway
            || peer == stream.local_addr().ok()?.ip().to_canonical();
        if first == [TLS_HANDSHAKE] {
            permit.has_tls = true;
            let stream = timeout(OPENING, self.tls.acceptor.accept(stream)).await.ok()?.ok()?;
            self.talk(stream, permit).await
        } else if self.tls.is_required && !is_local {
            stream.write_all(&refusal(400, WANTS_TLS)).await.ok()
        } else {
            self.talk(stream, permit).await
        }
    }

    async fn talk(mut self, stream: impl Socket, permit: ConnectionPermit) -> Option<()> {
        let service = tower::ServiceExt::map_request(self.router, move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(permit.clone());
            request
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE);
        let connection =
            builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)).with_upgrades();
        tokio::pin!(connection);
        tokio::select! {
            // A request that has arrived is read first, and so still answered.
            biased;
            ended = &mut connection => return ended.ok(),
            _ = self.is_shut.wait_for(|is_shut| *is_shut) => connection.as_mut().graceful_shutdown(),
        }
        connection.await.ok()
    }
}

fn refusal(code: u16, message: &str) -> Vec<u8> {
    let body = serde_json::json!({ "code": code, "message": message }).to_string();
    let head = "content-type: application/json\r\nconnection: close\r\ncontent-length";
    format!("HTTP/1.1 {code} Refused\r\n{head}: {}\r\n\r\n{body}", body.len()).into_bytes()
}
