//! The listing of sandboxes, and its query.

use axum::Json;
use axum::extract::RawQuery;
use forkling_engine::{Error, ErrorKind, ListOptions, Result, SandboxInfo, SortKey, State};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::variables::HideValues;
use crate::daemon::Daemon;
use crate::http::Answer;

fn variant<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    T::deserialize(text.into_deserializer()).map_err(|error: value::Error| error.to_string())
}

/// By hand, since the framework's parser takes no name twice.
fn options(query: &str) -> Result<ListOptions> {
    let mut options = ListOptions::default();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let flag = || value.parse().map_err(|_| "it is true or false".to_owned());
        let mut set = || {
            match &*name {
                "label" => options.labels.push(value.to_string()),
                "state" => options.states.push(variant(&value)?),
                "template" => options.template = Some(value.to_string()),
                "sort" => options.sort = variant(&value)?,
                "reverse" => options.reverse = flag()?,
                "limit" => {
                    options.limit = Some(value.parse().map_err(|_| "it is a whole number".to_owned())?)
                }
                "usage" => options.usage = flag()?,
                _ => return Err("there is no such parameter".to_owned()),
            }
            Ok(())
        };
        set().map_err(|why| {
            Error::new(ErrorKind::Invalid, format!("the query's {name} is not valid: {why}"))
        })?;
    }
    Ok(options)
}

/// Lists sandboxes, by default oldest first.
#[utoipa::path(
    get, path = "/sandboxes",
    params(
        ("label" = Option<Vec<String>>, Query, description = "NAME=VALUE, or NAME for any value. All must match."),
        ("state" = Option<Vec<State>>, Query, description = "Any of these."),
        ("template" = Option<String>, Query, description = "NAME or NAME:TAG."),
        ("sort" = Option<SortKey>, Query),
        ("reverse" = Option<bool>, Query),
        ("limit" = Option<usize>, Query),
        ("usage" = Option<bool>, Query, description = "Adds each one's memory, stored bytes and last activity."),
    ),
    responses((status = 200, body = [SandboxInfo])),
)]
pub async fn list(daemon: Daemon, RawQuery(query): RawQuery) -> Answer<Json<Vec<SandboxInfo>>> {
    let options = options(&query.unwrap_or_default())?;
    Ok(Json(daemon.list(move |engine| engine.list_with(&options)).await?.hide_values()))
}
