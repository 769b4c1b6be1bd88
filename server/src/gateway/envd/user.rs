//! Which of the guest's users a request names, and for `/files` which path.

use axum::http::{HeaderMap, Uri, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forkling_protocol::{Request, TreeOperation, TreeRequest};
use serde::Deserialize;

use crate::http::{Problem, Result, query};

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
    username: Option<String>,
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

    pub fn required_path(&self) -> Result<&str> {
        self.path.as_deref().ok_or_else(|| Problem::invalid("the query has no path"))
    }

    /// A request about a path, on behalf of the query's user.
    pub fn request(&self, path: &str, operation: TreeOperation) -> Request {
        Request::Tree(TreeRequest { path: path.to_owned(), owner: self.username.clone(), operation })
    }
}
