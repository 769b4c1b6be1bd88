//! The daemon's one port: plain HTTP, TLS and the links from peers side by side, with a limit on connections.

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
use tokio_rustls::LazyConfigAcceptor;

use super::tls::Tls;
use crate::api::Socket;
use crate::http::ConnectionPermit;
use crate::peers::{Channel, Forwarded, Identity};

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
    /// In a fleet, what peers must show, and the routes of their control channel.
    pub for_peers: Option<(Arc<Identity>, Router)>,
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
                    let permit =
                        ConnectionPermit { _permit: permit.into(), has_tls: false, companions: Vec::new() };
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
            let start =
                timeout(OPENING, LazyConfigAcceptor::new(Default::default(), stream)).await.ok()?.ok()?;
            let offered = start.client_hello().alpn().into_iter().flatten().next().map(Vec::from);
            let channel =
                Channel::ALL.into_iter().find(|channel| offered.as_deref() == Some(channel.protocol()));
            let config = match channel {
                Some(_) => self.for_peers.as_ref()?.0.server.clone(),
                None => self.tls.acceptor.config().clone(),
            };
            let stream = timeout(OPENING, start.into_stream(config)).await.ok()?.ok()?;
            self.talk(stream, permit, channel).await
        } else if self.tls.is_required && !is_local {
            stream.write_all(&refusal(400, WANTS_TLS)).await.ok()
        } else {
            self.talk(stream, permit, None).await
        }
    }

    /// `channel` is given for a peer that has shown the fleet's certificate.
    async fn talk(
        mut self,
        stream: impl Socket,
        permit: ConnectionPermit,
        channel: Option<Channel>,
    ) -> Option<()> {
        let router = if channel == Some(Channel::Control) { self.for_peers?.1 } else { self.router };
        let service = tower::ServiceExt::map_request(router, move |mut request: hyper::Request<_>| {
            let mut permit = permit.clone();
            if let Some(forwarded) = Forwarded::take_from(request.headers_mut()).filter(|_| channel.is_some())
            {
                permit.has_tls = forwarded.has_tls;
                request.extensions_mut().insert(forwarded);
            }
            request.extensions_mut().insert(permit);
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
