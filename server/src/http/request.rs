//! Reads a request's body, query and headers, with errors that name what is wrong.

use axum::extract::Query;
use axum::http::header::AsHeaderName;
use axum::http::{HeaderMap, Uri};
use forkling_engine::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

/// Reads a JSON object. An empty body stands for all the defaults.
pub(crate) fn parse<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T> {
    // serde would take a list's items for the fields, in their order.
    ensure!(!body.trim_ascii_start().starts_with(b"["), malformed("it must be an object, not a list"));
    parse_any(body)
}

/// The same for any JSON value.
pub(crate) fn parse_any<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T> {
    if body.is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body).map_err(malformed)
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("the request is not valid: {why}"))
}

pub(crate) fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    let query = Query::try_from_uri(uri).map_err(|error| Error::new(ErrorKind::Invalid, error.body_text()));
    Ok(query?.0)
}

/// A header's value, if it is there and is text.
pub(crate) fn header_text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}
