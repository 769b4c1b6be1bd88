//! Requests to one repository: choosing the scheme, logging in, and explaining a refusal.
//!
//! The `oci-client` crate does not fit here. It reads manifests, tokens and error messages without a size limit,
//! and sends the password to whatever token service a registry names, even over plain HTTP.

use std::io::{BufReader, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::blocking::Response;
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::transport::{Body, Transport, malformed};
use crate::error::{Error, Result};
use crate::reference::Reference;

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
        let transport = Transport::new(&url_of("https", reference, "")?, options.plain_http)?;
        let credentials = options.credentials.as_ref();
        Ok(Self { transport, reference, credentials, scheme: None, authorization: None })
    }

    /// Fetches `manifests/…` or `blobs/…`.
    pub fn get(&mut self, path: &str) -> Result<Body> {
        let mut response = match self.scheme {
            Some(scheme) => self.send(scheme, path)?,
            None => self.first_contact(path)?,
        };
        // Tokens expire, so any request may be challenged. Only the registry's own challenge counts.
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(authorization) = self.answer(&response)?
        {
            response = self.transport.send(response.url(), Some(&authorization))?;
            self.authorization = Some(authorization);
        }
        self.accept(self.transport.follow(response, self.authorization.as_deref())?)
    }

    fn send(&self, scheme: &str, path: &str) -> Result<Response> {
        self.transport.send(&url_of(scheme, self.reference, path)?, self.authorization.as_deref())
    }

    /// HTTPS comes first even where HTTP is allowed.
    fn first_contact(&mut self, path: &str) -> Result<Response> {
        let (scheme, response) = match self.send("https", path) {
            Ok(response) => ("https", response),
            Err(error) => match self.send("http", path) {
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
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
        let response = self.transport.send(&url, basic)?;
        let answer = json(self.accept(self.transport.follow(response, basic)?)?);
        let token_under = |key| answer[key].as_str().filter(|token| !token.is_empty());
        let token = token_under("token").or(token_under("access_token"));
        token.map(str::to_owned).ok_or_else(|| lacks("the registry's token service gave no token"))
    }

    fn accept(&self, response: Response) -> Result<Body> {
        let status = response.status();
        let reason = match (status.as_u16(), self.credentials) {
            (200, _) => return Ok(Body(response)),
            (401 | 403, None) => "the image does not exist, or it needs credentials".to_owned(),
            (401 | 403, Some(login)) => format!("the registry denies access to {}", login.username),
            (404, _) => "the registry has no such image".to_owned(),
            (429, _) => "the registry's rate limit is reached".to_owned(),
            _ => "the registry failed".to_owned(),
        };
        let said = json(response)["errors"][0]["message"].as_str().map(|said| format!(": {said:.300}"));
        Err(Error::Registry(format!("{reason} ({status}{})", said.unwrap_or_default())))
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
}
