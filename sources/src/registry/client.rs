//! Requests to one repository: choosing the scheme, answering challenges and following redirects.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::options::{Credentials, Options};
use crate::error::{Error, Result};
use crate::reference::Reference;

const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
/// For connecting, and for any silence after that.
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));
const MAX_REDIRECTS: usize = 10;

pub struct Client<'a> {
    agent: Agent,
    reference: &'a Reference,
    options: &'a Options,
    /// Known after the first answer.
    scheme: Option<&'static str>,
    authorization: Option<String>,
}

impl<'a> Client<'a> {
    pub fn new(reference: &'a Reference, options: &'a Options) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        #[expect(deprecated, reason = "the other provider is a large C library")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::Specific(Arc::new(roots)));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("forkling/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(TIMEOUT)
            .timeout_connect(TIMEOUT)
            .timeout_recv_response(TIMEOUT)
            .timeout_per_read(TIMEOUT)
            .timeout_per_write(TIMEOUT);
        Self { agent: config.build().into(), reference, options, scheme: None, authorization: None }
    }

    /// Fetches `manifests/…` or `blobs/…`.
    pub fn get(&mut self, path: &str) -> Result<impl Read + use<>> {
        let Reference { host, repository, .. } = self.reference;
        let url = |scheme| format!("{scheme}://{host}/v2/{repository}/{path}");
        let (scheme, mut response) = match self.scheme {
            Some(scheme) => (scheme, self.send(&url(scheme), self.authorization.as_deref())?),
            None => self.first_contact(url)?,
        };
        self.scheme = Some(scheme);
        // Tokens expire, so any request may be challenged. Only the registry's own challenge counts.
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(authorization) = self.answer(&response)?
        {
            response = self.follow(&url(scheme), Some(&authorization))?;
            self.authorization = Some(authorization);
        } else if response.status().is_redirection() {
            response = self.redirected(&url(scheme), self.authorization.as_deref(), response)?;
        }
        Ok(self.accept(response)?.into_reader())
    }

    /// HTTPS comes first even where HTTP is allowed.
    fn first_contact(&self, url: impl Fn(&'static str) -> String) -> Result<(&'static str, Response<Body>)> {
        let error = match self.send(&url("https"), None) {
            Ok(response) => return Ok(("https", response)),
            Err(error) => error,
        };
        match self.send(&url("http"), None) {
            // That status is how a server that speaks TLS refuses plain HTTP.
            Ok(response) if response.status() != StatusCode::BAD_REQUEST => Ok(("http", response)),
            _ => Err(error),
        }
    }

    fn send(&self, url: &str, authorization: Option<&str>) -> Result<Response<Body>> {
        let uri = parse(url)?;
        let host = uri.authority().map_or("", |authority| authority.as_str());
        let is_local = is_loopback(&uri);
        let registry_is_local =
            || parse(&format!("http://{}", self.reference.host)).is_ok_and(|uri| is_loopback(&uri));
        if uri.scheme_str() != Some("https") && !self.options.plain_http && !(is_local && registry_is_local())
        {
            return Err(Error::Registry(format!(
                "the registry refers to {host} over plain HTTP, which is not allowed"
            )));
        }
        let mut request = self.agent.get(&uri).header("accept", ACCEPT);
        if let Some(authorization) = authorization {
            request = request.header("authorization", authorization);
        }
        if is_local {
            request = request.config().proxy(None).build();
        }
        request.call().map_err(|error| Error::Registry(format!("cannot reach {host}: {error}")))
    }

    fn follow(&self, url: &str, authorization: Option<&str>) -> Result<Response<Body>> {
        self.redirected(url, authorization, self.send(url, authorization)?)
    }

    /// The authorization goes to no other scheme, host or port than that of `url`.
    fn redirected(
        &self,
        url: &str,
        authorization: Option<&str>,
        mut response: Response<Body>,
    ) -> Result<Response<Body>> {
        let home = origin(url)?;
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            url = match location {
                None => return Ok(response),
                Some(rest) if rest.starts_with("//") => {
                    format!("{}:{rest}", parse(&url)?.scheme_str().unwrap_or("https"))
                }
                Some(path) if path.starts_with('/') => origin(&url)? + path,
                Some(whole) => whole.to_owned(),
            };
            let is_same_origin = origin(&url)? == home;
            response = self.send(&url, authorization.filter(|_| is_same_origin))?;
        }
        Err(Error::Registry("the registry redirects too often".into()))
    }

    /// The authorization that a challenge asks for, if it can be had.
    fn answer(&self, response: &Response<Body>) -> Result<Option<String>> {
        let basic = self.options.credentials.as_ref().map(|Credentials { username, password }| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
        });
        let challenges = response.headers().get_all("www-authenticate");
        let bearer = challenges.iter().find_map(|challenge| {
            let (scheme, rest) = challenge.to_str().ok()?.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| parameters(rest))
        });
        let Some(bearer) = bearer else { return Ok(basic) };
        let realm = bearer
            .get("realm")
            .ok_or_else(|| Error::Registry("the registry names no token service".into()))?;
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(bearer.get_key_value("service"));
        query.append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
        let url = format!("{realm}{}{}", if realm.contains('?') { '&' } else { '?' }, query.finish());
        let answer = json(self.accept(self.follow(&url, basic.as_deref())?)?);
        let token_under = |key| answer[key].as_str().filter(|token| !token.is_empty());
        match token_under("token").or(token_under("access_token")) {
            Some(token) => Ok(Some(format!("Bearer {token}"))),
            None => Err(Error::Registry("the registry's token service gave no token".into())),
        }
    }

    fn accept(&self, response: Response<Body>) -> Result<Body> {
        let status = response.status();
        let reason = match (status.as_u16(), &self.options.credentials) {
            (200, _) => return Ok(response.into_body()),
            (401 | 403, None) => "the image does not exist, or it needs credentials".to_owned(),
            (401 | 403, Some(Credentials { username, .. })) => {
                format!("the registry denies access to {username}")
            }
            (404, _) => "the registry has no such image".to_owned(),
            (429, _) => "the registry's rate limit is reached".to_owned(),
            _ => "the registry failed".to_owned(),
        };
        let said =
            json(response.into_body())["errors"][0]["message"].as_str().map(|said| format!(": {said:.300}"));
        Err(Error::Registry(format!("{reason} ({status}{})", said.unwrap_or_default())))
    }
}

/// Anything that is not JSON of a sane size counts as `null`.
fn json(body: Body) -> Value {
    serde_json::from_reader(body.into_reader().take(1 << 20)).unwrap_or_default()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A URL may hold a signature, so the error does not show it.
fn parse(url: &str) -> Result<Uri> {
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    uri.ok_or_else(|| {
        Error::Registry("the registry's address, or one that it refers to, is malformed".into())
    })
}

fn origin(url: &str) -> Result<String> {
    let parts = parse(url)?.into_parts();
    let (Some(scheme), Some(host)) = (parts.scheme, parts.authority) else { return Ok(String::new()) };
    Ok(format!("{scheme}://{host}"))
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Reads `name="value", name=value`.
fn parameters(mut text: &str) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    while let Some((name, rest)) = text.split_once('=') {
        let split = rest.strip_prefix('"').map_or(rest.split_once(','), |quoted| quoted.split_once('"'));
        let (value, rest) = split.unwrap_or((rest, ""));
        all.entry(name.trim_matches([',', ' ']).to_lowercase()).or_insert(value.to_owned());
        text = rest;
    }
    all
}
