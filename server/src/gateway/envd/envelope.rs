//! Connect's messages and errors on the wire. In a stream, each has one byte of flags, a 32-bit big-endian length,
//! then JSON.

use std::io;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;

use crate::http::{Problem, Result, error_response};

pub(super) const MAX_MESSAGE: usize = 16 << 20;

const PLAIN: u8 = 0;
const END_OF_STREAM: u8 = 2;

pub(super) type BodyReader = StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>;

pub(super) fn read_body(body: Body) -> BodyReader {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other).boxed())
}

pub(super) fn broken(error: impl std::fmt::Display) -> Problem {
    Problem::invalid(format!("cannot read the request: {error}"))
}

pub(super) fn too_large() -> Problem {
    Problem::too_large(format!("a message can have at most {MAX_MESSAGE} bytes"))
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    // The parser's error may quote the whole input.
    let parsed = serde_json::from_slice(json).map_err(|error| error.to_string());
    parsed.map_err(|error| Problem::invalid(format!("malformed or unsupported request: {error:.300}")))
}

/// The messages of a request.
pub(super) struct Incoming(pub BodyReader);

impl Incoming {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if self.0.fill_buf().await.map_err(broken)?.is_empty() {
            return Ok(None);
        }
        let flags = self.0.read_u8().await.map_err(broken)?;
        ensure!(flags == PLAIN, Problem::unsupported("compressed or flagged messages"));
        let length = self.0.read_u32().await.map_err(broken)? as usize;
        ensure!(length <= MAX_MESSAGE, too_large());
        let mut json = vec![0; length];
        self.0.read_exact(&mut json).await.map_err(broken)?;
        parse(&json).map(Some)
    }
}

fn wrap(flags: u8, json: &str) -> Bytes {
    let length = u32::try_from(json.len()).expect("a message is made from one frame, which is far smaller");
    [&[flags][..], &length.to_be_bytes(), json.as_bytes()].concat().into()
}

pub(super) fn message(json: &str) -> Bytes {
    wrap(PLAIN, json)
}

pub(super) fn end(fault: Option<Fault>) -> Bytes {
    wrap(END_OF_STREAM, &fault.map_or_else(|| json!({}), |fault| json!({ "error": fault })).to_string())
}

/// An error in Connect's terms. A handler's problem becomes one when it is sent.
#[derive(Debug, Serialize)]
pub(super) struct Fault {
    #[serde(skip)]
    pub status: StatusCode,
    code: &'static str,
    message: String,
}

impl Fault {
    pub fn already_exists(message: String) -> Self {
        Self { status: StatusCode::CONFLICT, code: "already_exists", message }
    }
}

impl From<Problem> for Fault {
    fn from(Problem { status, message, .. }: Problem) -> Self {
        let (status, code) = match status.as_u16() {
            400 => (status, "invalid_argument"),
            401 => (status, "unauthenticated"),
            403 => (status, "permission_denied"),
            404 => (status, "not_found"),
            // A cut connection is a conflict too, and the SDKs take `already_exists` for a kind of success.
            409 => (status, "aborted"),
            // The SDKs report `resource_exhausted` as a rate limit, which waiting would cure.
            413 | 422 | 507 => (StatusCode::BAD_REQUEST, "out_of_range"),
            415 | 501 => (status, "unimplemented"),
            429 => (status, "resource_exhausted"),
            502 | 503 => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            504 => (status, "deadline_exceeded"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self { status, code, message }
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        error_response(self.status, self)
    }
}
