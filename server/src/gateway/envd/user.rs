//! Which of the guest's users a request names, and for `/files` which path.

use axum::http::{HeaderMap, Uri, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;

use crate::http::parse::query;
use crate::http::problem::{Problem, Result};

/// The name in `Authorization: Basic`. The sandbox's token is the proof, so there is no password.
pub(super) fn from_headers(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(value) = headers.get(header::AUTHORIZATION) else { return Ok(None) };
    let (scheme, encoded) = value.to_str().unwrap_or_default().split_once(' ').unwrap_or_default();
    // Another scheme is meant for a proxy on the way.
    if !scheme.eq_ignore_ascii_case("basic") {
        return Ok(None);
    }
    let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    match text.as_ref().and_then(|text| text.split_once(':')) {
        Some((name, _)) => Ok((!name.is_empty()).then(|| name.to_owned())),
        None => Err(Problem::unauthorized("Authorization must hold `NAME:` in base64")),
    }
}

#[derive(Deserialize)]
pub(super) struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    signature: Option<String>,
}

impl FileQuery {
    pub fn of(uri: &Uri, headers: &HeaderMap) -> Result<Self> {
        let Self { path, username, signature } = query(uri)?;
        let username = match username.filter(|name| !name.is_empty()) {
            // A signature covers the query alone, so a header must not add a user to it.
            None if signature.is_none() => from_headers(headers)?,
            name => name,
        };
        Ok(Self { path: path.filter(|path| !path.is_empty()), username, signature })
    }
}
