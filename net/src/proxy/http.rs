//! Passes a guest's HTTP/1 requests on, one by one, since each names its own host.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, copy_bidirectional, duplex};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::mask::{Mask, Masked};
use super::passage::{HTTP, Passage};

const BUFFER: usize = 64 << 10;

/// A status, and why.
type Refusal = (StatusCode, String);

struct Forwarder {
    passage: Passage,
    /// The name that the guest's TLS is for. The server must prove to be that.
    tls_name: Option<String>,
    server: Option<SendRequest<Incoming>>,
    /// They end with the guest's connection.
    tasks: JoinSet<()>,
    /// The guest's side and the server's, once they have agreed on another protocol.
    upgrade: Option<(OnUpgrade, OnUpgrade)>,
}

/// The host that a request is for, if it names exactly one.
fn host_of(request: &Request<Incoming>) -> Option<String> {
    let name = |authority: &Authority| authority.host().trim_end_matches('.').to_ascii_lowercase();
    let [header] = Vec::from_iter(request.headers().get_all(header::HOST))[..] else { return None };
    let header =
        Authority::try_from(header.as_bytes()).ok().filter(|header| !header.as_str().contains('@'))?;
    Some(name(&header)).filter(|host| request.uri().authority().is_none_or(|own| name(own) == *host))
}

fn failed(error: impl std::fmt::Display) -> Refusal {
    (StatusCode::BAD_GATEWAY, error.to_string())
}

impl Forwarder {
    async fn handshake(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> hyper::Result<SendRequest<Incoming>> {
        let mut builder = client::Builder::new();
        let (sender, connection) = builder.preserve_header_case(true).handshake(TokioIo::new(stream)).await?;
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(async { _ = connection.with_upgrades().await });
        Ok(sender)
    }

    async fn server(&mut self) -> io::Result<&mut SendRequest<Incoming>> {
        let mut server = self.server.take();
        if let Some(earlier) = &mut server
            && earlier.ready().await.is_err()
        {
            server = None;
        }
        let server = match (server, self.tls_name.clone()) {
            (Some(server), _) => Ok(server),
            (None, None) => {
                let stream = self.passage.connect().await?;
                self.handshake(stream).await
            }
            (None, Some(name)) => {
                let stream = self.passage.connect().await?;
                let stream = self.passage.gate.host.outside.secure(&name, stream).await?;
                self.handshake(stream).await
            }
        };
        Ok(self.server.insert(server.map_err(io::Error::other)?))
    }

    /// The host that the request may go to. Where any protocol may pass, it need name none.
    async fn admit(&mut self, request: &Request<Incoming>) -> Result<String, Refusal> {
        let denied = || {
            (
                StatusCode::FORBIDDEN,
                "the sandbox may not reach that host; `forkling logs` says why".to_owned(),
            )
        };
        match (host_of(request), &self.tls_name) {
            (Some(host), Some(name)) if host == *name => Ok(host),
            (_, Some(name)) => {
                Err((StatusCode::MISDIRECTED_REQUEST, format!("this connection is only for {name}")))
            }
            (Some(host), None) if crate::destination::is_name(&host) => {
                let has_moved = self.passage.admit(HTTP, &host).await.ok_or_else(denied)?;
                self.server.take_if(|_| has_moved);
                Ok(host)
            }
            (_, None) => self.passage.admit_other().map(|()| String::new()).ok_or_else(denied),
        }
    }

    async fn forward(&mut self, mut request: Request<Incoming>) -> Result<Response<Masked>, Refusal> {
        let host = self.admit(&request).await?;
        let gate = self.passage.gate.clone();
        let injection = &gate.policy().injection;
        let refuse = |why: String| {
            gate.deny::<()>(format_args!("a request to {host}"), &why);
            failed(why)
        };
        if request.method() == Method::TRACE && injection.concerns(&host) {
            return Err(refuse("TRACE would show its secrets".to_owned()));
        }
        let hidden =
            injection.apply(&host, self.tls_name.is_some(), request.headers_mut()).map_err(refuse)?;
        let mask = Mask::new(hidden);
        if !mask.is_empty() {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let guest_side = hyper::upgrade::on(&mut request);
        let server = self.server().await.map_err(|error| refuse(format!("cannot connect to it: {error}")))?;
        let mut response = server.send_request(request).await.map_err(failed)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.upgrade = Some((guest_side, hyper::upgrade::on(&mut response)));
        }
        let mut encodings = response.headers().get_all(header::CONTENT_ENCODING).iter();
        if !mask.is_empty() && encodings.any(|encoding| encoding != "identity") {
            return Err(refuse(
                "its answer is compressed though that was declined, and may hide a secret".into(),
            ));
        }
        mask.cover_headers(response.headers_mut());
        if !mask.is_empty() {
            response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        }
        Ok(response.map(|body| Masked::new(mask, body)))
    }
}

fn explain((status, why): Refusal) -> Response<Masked> {
    let mut response = Response::new(Masked::text(format!("Forkling's egress proxy: {why}\n")));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

/// Serves `guest` until it ends. Gives nothing if it is to see a reset.
pub(super) async fn serve(
    passage: Passage,
    tls_name: Option<String>,
    mut guest: impl AsyncRead + AsyncWrite + Unpin,
) -> Option<()> {
    // An upgrade needs a stream that it can own.
    let (mut near, far) = duplex(BUFFER);
    let forwarder = Forwarder { passage, tls_name, server: None, tasks: JoinSet::new(), upgrade: None };
    let relay = async { copy_bidirectional(&mut guest, &mut near).await.map(drop).map_err(drop) };
    let answer = async { answer_all(forwarder, far).await.ok_or(()) };
    tokio::try_join!(biased; answer, relay).ok().map(drop)
}

async fn answer_all(forwarder: Forwarder, guest: DuplexStream) -> Option<()> {
    let forwarder = Arc::new(Mutex::new(forwarder));
    let shared = forwarder.clone();
    let service = service_fn(move |request| {
        let forwarder = shared.clone();
        async move { Ok::<_, Infallible>(forwarder.lock().await.forward(request).await.unwrap_or_else(explain)) }
    });
    let mut builder = server::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false).half_close(true);
    builder.serve_connection(TokioIo::new(guest), service).with_upgrades().await.ok()?;
    let Some((guest, server)) = forwarder.lock().await.upgrade.take() else { return Some(()) };
    let (guest, server) = tokio::try_join!(guest, server).ok()?;
    copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(server)).await.ok().map(drop)
}
