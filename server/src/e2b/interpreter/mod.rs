//! The code interpreter's routes. The contexts themselves live in the guest's agent.

mod contexts;
mod execute;
mod lines;
mod text;

use axum::Router;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::routing::{delete, get, post};
use forkling_protocol::Language;
use forkling_protocol::frame::MAX_PAYLOAD;
use serde::de::DeserializeOwned;

use super::problem::{Problem, Result};

pub(super) fn routes() -> Router {
    Router::new()
        .route("/health", get(axum::Json("OK")))
        .route("/execute", post(execute::execute))
        .route("/contexts", get(contexts::list).post(contexts::create))
        .route("/contexts/{id}", delete(contexts::remove))
        .route("/contexts/{id}/restart", post(contexts::restart))
        .layer(DefaultBodyLimit::max(MAX_PAYLOAD))
        .layer(axum::middleware::map_response(crate::api::refuse_in_json))
}

fn parse<T: DeserializeOwned>(body: &Bytes) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Problem::invalid(format!("bad request: {:.200}", error.to_string())))
}

fn language(name: Option<&str>) -> Result<Language> {
    match name.unwrap_or_default().trim().to_lowercase().as_str() {
        "" | "python" => Ok(Language::Python),
        "javascript" | "js" => Ok(Language::Javascript),
        "bash" => Ok(Language::Bash),
        other => Err(Problem::unsupported(&format!(
            "the language \"{other:.40}\"; it runs python, bash and, where the template has Node, javascript"
        ))),
    }
}
