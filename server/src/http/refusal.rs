//! Errors as the native API gives them.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Error, ErrorKind};
use serde::Serialize;

use crate::api::types::ErrorBody;

pub(crate) type Answer<T> = Result<T, Refusal>;

pub(crate) struct Refusal(pub StatusCode, pub Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Conflict | ErrorKind::NeedsSetup => StatusCode::CONFLICT,
            ErrorKind::Exhausted => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, error) = self;
        let body = ErrorBody { code: status.as_u16(), kind: Some(error.kind()), message: error.to_string() };
        error_response(status, body)
    }
}

/// Every API's errors are sent through this, whatever their bodies.
pub(crate) fn error_response(status: StatusCode, body: impl Serialize) -> Response {
    let retry_after = (status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
    (status, retry_after, Json(body)).into_response()
}

/// The framework refuses a body that is too large, or a path that it cannot decode, in plain text.
pub(crate) async fn refuse_in_json(response: Response) -> Response {
    const MAX_TEXT: usize = 4096;
    let status = response.status();
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !status.is_client_error() {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), MAX_TEXT).await.unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => "the request's body is too large".to_owned(),
        _ if text.is_empty() => status.to_string(),
        _ => String::from_utf8_lossy(&text).into_owned(),
    };
    Refusal(status, Error::new(ErrorKind::Invalid, message)).into_response()
}
