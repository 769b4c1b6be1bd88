//! Errors in the Connect protocol's terms. A handler's problem becomes a fault when it is sent.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::http::problem::Problem;
use crate::http::refusal::error_response;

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
    fn from(Problem { status, message }: Problem) -> Self {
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
