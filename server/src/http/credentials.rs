//! Where a request has its key and its project. Never in a cookie, so no other site can have a browser send them.

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::header_text;
use crate::api::{KEY_HEADER, PROJECT_HEADER};

/// A page can set no header on a WebSocket but its list of protocols.
fn in_protocols<'a>(headers: &'a HeaderMap, prefix: &str) -> Option<&'a str> {
    header_text(headers, header::SEC_WEBSOCKET_PROTOCOL)?
        .split(',')
        .find_map(|it| it.trim().strip_prefix(prefix))
}

pub(crate) fn offered_key(headers: &HeaderMap) -> Option<Vec<u8>> {
    let value = |name| headers.get(name).map(|value| value.as_bytes());
    // Prometheus can send only the second.
    let plain = value(KEY_HEADER).or_else(|| value(header::AUTHORIZATION.as_str())?.strip_prefix(b"Bearer "));
    plain.map(Vec::from).or_else(|| BASE64_URL_SAFE_NO_PAD.decode(in_protocols(headers, "key.")?).ok())
}

pub(crate) fn offered_project(headers: &HeaderMap) -> Option<&str> {
    header_text(headers, PROJECT_HEADER).or_else(|| in_protocols(headers, "project."))
}
