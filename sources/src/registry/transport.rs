//! HTTP for one pull: TLS, proxies, timeouts, redirects, and where plain HTTP is allowed.

use std::io::{self, Read};
use std::iter::successors;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use reqwest::blocking::{Client, ClientBuilder, RequestBuilder, Response};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, Url};
use rustls::{ClientConfig, RootCertStore};

use crate::error::{Error, Result};

const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
/// For a response's head, and then for each read of its body.
const TIMEOUT: Duration = Duration::from_secs(30);
pub const MAX_REDIRECTS: usize = 10;

/// A client that follows no redirect, and trusts the authorities that this machine does.
fn builder() -> Result<ClientBuilder> {
    // reqwest's own verifier fails on a machine without root certificates, even for plain HTTP.
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "the provider that replaces it takes minutes to build")]
    let tls = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions().map_err(cannot_start)?;
    Ok(Client::builder()
        .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
        .user_agent(concat!("forkling/", env!("CARGO_PKG_VERSION")))
        .redirect(Policy::none())
        .timeout(TIMEOUT))
}

/// Whether the host of that name may be asked at that address.
pub type MayReach = dyn Fn(&str, SocketAddr) -> bool + Send + Sync;

/// A client for `url` that connects only to those of its addresses that are allowed.
pub fn client_within(url: &Url, may_reach: &dyn Fn(&str, SocketAddr) -> bool) -> Result<Client> {
    let host = url.host_str().unwrap_or_default();
    // A name that only a proxy knows has no address here. Without a proxy, it is then not reached.
    let found = url.socket_addrs(|| None).unwrap_or_default();
    let open = Vec::from_iter(found.iter().copied().filter(|address| may_reach(host, *address)));
    let advice = "is not a public address; list it in the daemon's egress to allow that";
    ensure!(found.is_empty() || !open.is_empty(), "{} {advice}", url.authority());
    let client = builder()?.resolve_to_addrs(host, &open);
    if is_loopback(url) { client.no_proxy() } else { client }.build().map_err(cannot_start)
}

pub fn send(request: RequestBuilder, url: &Url) -> Result<Response> {
    request.send().map_err(|error| {
        let message = format!("cannot reach {}: {}", url.authority(), root_cause(&error));
        Error::Unavailable { message, retry_after: None }
    })
}

/// Sends requests to a registry, and to the servers that it refers to.
pub struct Transport {
    /// For loopback addresses, which no proxy can reach.
    direct: Client,
    /// Uses the proxy that the environment names, if any.
    proxied: Client,
    registry_is_local: bool,
    plain_http: bool,
    may_reach: Option<Arc<MayReach>>,
}

impl Transport {
    /// Without `plain_http`, plain HTTP is allowed only on loopback, and only if `registry` is there too.
    pub fn new(registry: &Url, plain_http: bool, may_reach: Option<Arc<MayReach>>) -> Result<Self> {
        Ok(Self {
            direct: builder()?.no_proxy().build().map_err(cannot_start)?,
            proxied: builder()?.build().map_err(cannot_start)?,
            registry_is_local: is_loopback(registry),
            plain_http,
            may_reach,
        })
    }

    /// Asks for the bytes from `offset` on, and follows no redirect.
    pub fn get(&self, url: &Url, authorization: Option<&str>, offset: u64) -> Result<Response> {
        let mut request = self.request(Method::GET, url)?.header(ACCEPT, MEDIA_TYPES);
        if let Some(authorization) = authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        send(request, url)
    }

    /// Posts a form, and follows no redirect.
    pub fn post(&self, url: &Url, fields: &[(&str, &str)]) -> Result<Response> {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let request =
            self.request(Method::POST, url)?.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        send(request.body(form), url)
    }

    fn request(&self, method: Method, url: &Url) -> Result<RequestBuilder> {
        let host = url.authority();
        let is_local = is_loopback(url);
        if url.scheme() == "http" && !self.plain_http && !(is_local && self.registry_is_local) {
            let reason = format!("the registry refers to {host} over plain HTTP, which is not allowed");
            return Err(Error::Registry(reason));
        }
        if let Some(may_reach) = &self.may_reach {
            return Ok(client_within(url, &**may_reach)?.request(method, url.clone()));
        }
        Ok(if is_local { &self.direct } else { &self.proxied }.request(method, url.clone()))
    }

    /// Follows redirects from `response`. The authorization goes only to the scheme, host and port that sent it.
    pub fn follow(
        &self,
        mut response: Response,
        authorization: Option<&str>,
        offset: u64,
    ) -> Result<Response> {
        let origin = response.url().origin();
        for _ in 0..MAX_REDIRECTS {
            let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let url = response.url().join(location).map_err(malformed)?;
            response = self.get(&url, authorization.filter(|_| url.origin() == origin), offset)?;
        }
        Err(Error::Registry("the registry redirects too often".into()))
    }
}

/// A response's body, whose errors say why the download broke off.
pub struct Body(pub Response);

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let broke_off = |error| io::Error::other(format!("the download broke off: {}", root_cause(&error)));
        self.0.read(buffer).map_err(broke_off)
    }
}

/// The error for a URL that cannot be parsed. It does not show the URL, which may hold a signature.
pub fn malformed<E>(_: E) -> Error {
    Error::Registry("the registry's address, or one that it refers to, is malformed".into())
}

pub fn cannot_start(error: impl std::error::Error + 'static) -> Error {
    Error::Registry(format!("cannot start an HTTP client: {}", root_cause(&error)))
}

/// reqwest's own message has the URL, which may hold a signature, and lacks the reason.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
