//! Requests that the daemon makes to an address which a user has given, as for a webhook.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Request, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::gate::HostNetwork;
use crate::rules::{Egress, Target};
use crate::{outside, resolver};

/// For the connection, the request and the head of its answer.
const TIME_LIMIT: Duration = Duration::from_secs(15);

/// An `http` or `https` address without a login.
#[derive(Clone, Debug)]
pub struct Url {
    uri: Uri,
    host: String,
    port: u16,
    has_tls: bool,
}

impl Url {
    /// The error says what to write instead.
    pub fn parse(text: &str) -> Result<Self, String> {
        let parse = || {
            let uri: Uri = text.parse().ok()?;
            let has_tls = [("http", false), ("https", true)]
                .into_iter()
                .find(|(name, _)| uri.scheme_str() == Some(name))?
                .1;
            let authority = uri.authority().filter(|authority| !authority.as_str().contains(['@', '[']))?;
            let port = match authority.as_str().split_once(':') {
                Some((_, port)) => port.parse().ok()?,
                None => [80, 443][usize::from(has_tls)],
            };
            Some(Self { host: authority.host().to_ascii_lowercase(), port, has_tls, uri })
        };
        parse().ok_or_else(|| {
            format!("{text:?} is not an address such as https://example.com/path, with no login or IPv6")
        })
    }
}

impl HostNetwork {
    /// The addresses of `url` that are public or in `private`. Where it has only others, the error is `PermissionDenied`.
    pub fn targets(&self, url: &Url, private: &Egress) -> io::Result<Vec<Target>> {
        let found = match url.host.parse::<Ipv4Addr>() {
            Ok(address) => vec![address.into()],
            Err(_) => resolver::addresses(&url.host).unwrap_or_default(),
        };
        let target = |address| {
            let IpAddr::V4(address) = address else { return None };
            let is_own = self.route.is_own(address);
            Some(Target { address, port: Some(url.port), names: Vec::new(), is_own, is_opaque: false })
        };
        let (open, closed): (Vec<_>, Vec<_>) = found.into_iter().filter_map(target).partition(|target| {
            (target.closed_block().is_none() || private.allows(target))
                && !(target.is_own && target.port == self.daemon_port)
        });
        match closed.first() {
            _ if !open.is_empty() => Ok(open),
            Some(target) => {
                Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("{target} is not public")))
            }
            None => Err(io::Error::other(format!("{} has no IPv4 address", url.host))),
        }
    }

    /// Returns the answer's status. No redirect is followed, and the address that was checked is the one that is used.
    pub fn post(
        &self,
        url: &Url,
        private: &Egress,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> io::Result<u16> {
        let targets = self.targets(url, private)?;
        let mut request = Request::post(url.uri.path_and_query().map_or("/", |path| path.as_str()));
        request =
            request.header(header::HOST, url.uri.authority().map_or("", |authority| authority.as_str()));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.body(Full::from(body)).map_err(io::Error::other)?;
        let post = async {
            let mut stream = Err(io::ErrorKind::HostUnreachable.into());
            for address in targets.iter().filter_map(|target| self.route.to(target.socket_address())) {
                if stream.is_err() {
                    stream = outside::dial(address).await;
                }
            }
            match url.has_tls {
                true => exchange(self.outside.secure(&url.host, stream?).await?, request).await,
                false => exchange(stream?, request).await,
            }
        };
        self.outside.runtime()?.block_on(async { tokio::time::timeout(TIME_LIMIT, post).await })?
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
) -> io::Result<u16> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    let response = sender.send_request(request);
    tokio::pin!(response);
    let response = tokio::select! {
        response = &mut response => response,
        _ = connection => response.await,
    };
    Ok(response.map_err(io::Error::other)?.status().as_u16())
}
