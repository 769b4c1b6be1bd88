//! Errors as answers: a [`Refusal`] on the native API, and a [`Problem`] on E2B's.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use forkling_engine::{Error, ErrorKind};
use forkling_protocol::FailureKind;
use serde::Serialize;

use crate::api::ErrorBody;

pub(crate) type Result<T, E = Problem> = std::result::Result<T, E>;

/// Returns early with the error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $error:expr) => {
        if !$condition {
            return Err($error.into());
        }
    };
}

/// E2B's SDKs tell some cases apart by the words of the message.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub status: StatusCode,
    pub message: String,
    is_over_quota: bool,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), is_over_quota: false }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::invalid(format!("Forkling does not support {what}"))
    }

    /// For a request to a sandbox that is not there to answer it.
    pub fn not_running(id: &str, why: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format!("The sandbox was not found running ({id}): {why}"))
    }
}

impl From<forkling_engine::Error> for Problem {
    fn from(error: forkling_engine::Error) -> Self {
        Refusal::from(error).into()
    }
}

impl From<Refusal> for Problem {
    fn from(Refusal(status, error): Refusal) -> Self {
        Self { is_over_quota: error.kind() == ErrorKind::Quota, ..Self::new(status, error) }
    }
}

impl From<forkling_protocol::Error> for Problem {
    fn from(error: forkling_protocol::Error) -> Self {
        use forkling_protocol::Error;
        let status = match &error {
            Error::Failed(failure) => match failure.kind {
                FailureKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
                FailureKind::Invalid => StatusCode::BAD_REQUEST,
                FailureKind::ProgramNotFound | FailureKind::NotExecutable => StatusCode::BAD_REQUEST,
                FailureKind::NotFound => StatusCode::NOT_FOUND,
                FailureKind::AlreadyExists => StatusCode::CONFLICT,
                FailureKind::PermissionDenied => StatusCode::FORBIDDEN,
                FailureKind::UnknownUser => StatusCode::UNAUTHORIZED,
                FailureKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
                // Not 429, which the SDKs would retry.
                FailureKind::Exhausted => StatusCode::UNPROCESSABLE_ENTITY,
                FailureKind::Other => StatusCode::INTERNAL_SERVER_ERROR,
            },
            Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, message, is_over_quota } = self;
        // E2B's SDKs would otherwise try again, and keep their caller waiting for the same answer.
        let advice = is_over_quota.then_some([("should-retry", "false")]);
        (advice, error_response(status, ErrorBody { code: status.as_u16(), kind: None, message }))
            .into_response()
    }
}

pub(crate) type Answer<T> = Result<T, Refusal>;

pub(crate) struct Refusal(pub StatusCode, pub Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Conflict | ErrorKind::NeedsSetup | ErrorKind::WentBack => StatusCode::CONFLICT,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Quota | ErrorKind::RateLimited => StatusCode::TOO_MANY_REQUESTS,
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
    let will_pass = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&status);
    let retry_after = will_pass.then_some([(header::RETRY_AFTER, "1")]);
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
