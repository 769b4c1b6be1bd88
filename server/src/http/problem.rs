//! Errors as E2B's SDKs expect them. They tell some cases apart by the words of the message.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use forkling_protocol::FailureKind;

use super::refusal::{Refusal, error_response};
use crate::api::types::ErrorBody;

pub(crate) type Result<T, E = Problem> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub status: StatusCode,
    pub message: String,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn unsupported(what: &str) -> Self {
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
        Self::new(status, error)
    }
}

impl From<forkling_protocol::Error> for Problem {
    fn from(error: forkling_protocol::Error) -> Self {
        use forkling_protocol::Error;
        let status = match &error {
            Error::Failed(failure) => match failure.kind {
                FailureKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
                FailureKind::Invalid | FailureKind::ProgramNotFound | FailureKind::NotExecutable => {
                    StatusCode::BAD_REQUEST
                }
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
        let Self { status, message } = self;
        error_response(status, ErrorBody { code: status.as_u16(), kind: None, message })
    }
}
