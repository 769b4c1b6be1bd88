//! What the interpreter's requests have in common.

use axum::body::Bytes;
use forkling_protocol::Language;
use serde::de::DeserializeOwned;

use crate::http::problem::{Problem, Result};

pub(super) fn parse<T: DeserializeOwned>(body: &Bytes) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Problem::invalid(format!("bad request: {:.200}", error.to_string())))
}

pub(super) fn language(name: Option<&str>) -> Result<Language> {
    match name.unwrap_or_default().trim().to_lowercase().as_str() {
        "" | "python" => Ok(Language::Python),
        "javascript" | "js" => Ok(Language::Javascript),
        "bash" => Ok(Language::Bash),
        other => Err(Problem::unsupported(&format!(
            "the language \"{other:.40}\"; it runs python, bash and, where the template has Node, javascript"
        ))),
    }
}
