//! Requests to one repository: choosing the scheme, logging in, and explaining a refusal.
//!
//! The `oci-client` crate does not fit here. It reads manifests, tokens and error messages without a size limit,
//! and sends the password to whatever token service a registry names, even over plain HTTP.

use std::io::{BufReader, Read};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::blocking::Response;
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::retry::{patiently, refusal, retry_after};
use super::transport::{Body, MayReach, Transport, malformed};
use crate::error::{Error, Result};
use crate::reference::Reference;

/// Docker's user name for a password that is an OAuth 2 refresh token.
pub const IDENTITY_TOKEN: &str = "<token>";

/// A session with one repository of a registry.
pub struct Client<'a> {
    transport: Transport,
    reference: &'a Reference,
    credentials: Option<&'a Credentials>,
    /// Known after the first answer.
    scheme: Option<&'static str>,
    authorization: Option<String>,
}

impl<'a> Client<'a> {
    /// Sends nothing yet.
    pub fn new(reference: &'a Reference, options: &'a Options) -> Result<Self> {
        let transport =
            Transport::new(&url_of("https", reference, "")?, options.plain_http, options.may_reach.clone())?;
        let credentials = options.credentials.as_ref();
        Ok(Self { transport, reference, credentials, scheme: None, authorization: None })
    }

    /// Fetches `manifests/…` or `blobs/…`, from `offset` on if the registry can. One that has never answered is tried once.
    pub fn get(&mut self, path: &str, offset: u64) -> Result<Body> {
        patiently(self, |this| this.scheme.is_some(), |this| this.get_once(path, offset))
    }

    fn get_once(&mut self, path: &str, offset: u64) -> Result<Body> {
        let mut response = match self.scheme {
            Some(scheme) => self.send(scheme, path, offset)?,
            None => self.first_contact(path)?,
        };
        // Tokens expire, so any request may be challenged. Only the registry's own challenge counts.
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(authorization) = self.answer(&response)?
        {
            response = self.transport.get(response.url(), Some(&authorization), offset)?;
            self.authorization = Some(authorization);
        }
        self.accept(self.transport.follow(response, self.authorization.as_deref(), offset)?)
    }

    fn send(&self, scheme: &str, path: &str, offset: u64) -> Result<Response> {
        self.transport.get(&url_of(scheme, self.reference, path)?, self.authorization.as_deref(), offset)
    }

    /// HTTPS comes first even where HTTP is allowed.
    fn first_contact(&mut self, path: &str) -> Result<Response> {
        let (scheme, response) = match self.send("https", path, 0) {
            Ok(response) => ("https", response),
            Err(error) => match self.send("http", path, 0) {
                // That status is how a server that speaks TLS refuses plain HTTP.
                Ok(response) if response.status() != StatusCode::BAD_REQUEST => ("http", response),
                _ => return Err(error),
            },
        };
        self.scheme = Some(scheme);
        Ok(response)
    }

    /// The authorization that a challenge asks for, if it can be had.
    fn answer(&self, response: &Response) -> Result<Option<String>> {
        let basic = self.credentials.map(|Credentials { username, password }| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
        });
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().flat_map(|value| value.to_str());
        let mut challenges = headers.flat_map(ChallengeParser::new).flatten();
        match challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer")) {
            Some(bearer) => Ok(Some(format!("Bearer {}", self.token(&bearer, basic.as_deref())?))),
            None => Ok(basic),
        }
    }

    /// Asks the token service that the challenge names for the right to pull.
    fn token(&self, challenge: &ChallengeRef, basic: Option<&str>) -> Result<String> {
        let parameter = |wanted: &str| {
            let (_, value) = challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            Some(value.to_unescaped())
        };
        let lacks = |what: &str| Error::Registry(what.to_owned());
        let realm = parameter("realm").ok_or_else(|| lacks("the registry names no token service"))?;
        let mut url = Url::parse(&realm).map_err(malformed)?;
        let service = parameter("service");
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = Vec::from_iter(service.as_deref().map(|service| ("service", service)));
        fields.push(("scope", &scope));
        let response = match self.credentials.filter(|login| login.username == IDENTITY_TOKEN) {
            Some(Credentials { password, .. }) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("client_id", "forkling"),
                    ("refresh_token", password),
                ]);
                self.transport.post(&url, &fields)?
            }
            None => {
                url.query_pairs_mut().extend_pairs(fields);
                self.transport.follow(self.transport.get(&url, basic, 0)?, basic, 0)?
            }
        };
        let answer = json(self.accept(response)?);
        let token_under = |key| answer[key].as_str().filter(|token| !token.is_empty());
        let token = token_under("token").or(token_under("access_token"));
        token.map(str::to_owned).ok_or_else(|| lacks("the registry's token service gave no token"))
    }

    fn accept(&self, response: Response) -> Result<Body> {
        let status = response.status();
        let reason = match (status.as_u16(), self.credentials) {
            (200 | 206, _) => return Ok(Body(response)),
            (401 | 403, None) => "the image does not exist, or it needs credentials".to_owned(),
            (401 | 403, Some(login)) => format!("the registry denies access to {}", login.username),
            (404, _) => "the registry has no such image".to_owned(),
            (429, _) => "the registry's rate limit is reached".to_owned(),
            _ => "the registry failed".to_owned(),
        };
        let retry_after = retry_after(&response);
        let said = json(response)["errors"][0]["message"].as_str().map(|said| format!(": {said:.300}"));
        Err(refusal(status, retry_after, format!("{reason} ({status}{})", said.unwrap_or_default())))
    }
}

fn url_of(scheme: &str, Reference { host, repository, .. }: &Reference, path: &str) -> Result<Url> {
    Url::parse(&format!("{scheme}://{host}/v2/{repository}/{path}")).map_err(malformed)
}

/// Anything that is not JSON of a sane size counts as `null`.
fn json(body: impl Read) -> Value {
    serde_json::from_reader(BufReader::new(body.take(1 << 20))).unwrap_or_default()
}

/// A login for a registry. It has no `Debug`, so that it stays out of logs.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    /// The account's name.
    pub username: String,
    /// Its password or access token.
    pub password: String,
}

/// The settings of one [`pull`](super::pull).
#[derive(Clone, Default)]
pub struct Options {
    /// Without these the pull is anonymous. See [`Credentials::from_docker_config`].
    pub credentials: Option<Credentials>,
    /// Allows plain HTTP to a registry that is not on loopback.
    pub plain_http: bool,
    /// Limits the registry, its token service and each redirect. Without it, any address is asked.
    pub may_reach: Option<Arc<MayReach>>,
}
