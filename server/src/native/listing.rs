//! The listing of sandboxes and the tree, and their queries.

use std::str::FromStr;

use axum::Json;
use axum::extract::{Path, RawQuery};
use forkling_engine::{
    Error, ErrorKind, ListOptions, Result, SandboxInfo, SortKey, State, TreeNode, TreeOptions,
};
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use utoipa::IntoParams;

use super::variables::HideValues;
use crate::daemon::Daemon;
use crate::http::Answer;

fn variant<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    T::deserialize(text.into_deserializer()).map_err(|error: value::Error| error.to_string())
}

fn parsed<T: FromStr>(text: &str, what: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("it is {what}"))
}

const FLAG: &str = "true or false";
const COUNT: &str = "a whole number";
const UNKNOWN: &str = "there is no such parameter";

/// By hand, since the framework's parser takes no name twice.
fn read_query<T: Default>(
    query: Option<String>,
    set: impl Fn(&mut T, &str, &str) -> Result<(), String>,
) -> Result<T> {
    let mut options = T::default();
    for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        set(&mut options, &name, &value).map_err(|why| {
            Error::new(ErrorKind::Invalid, format!("the query's {name} is not valid: {why}"))
        })?;
    }
    Ok(options)
}

fn set_for_list(options: &mut ListOptions, name: &str, value: &str) -> Result<(), String> {
    match name {
        "label" => options.labels.push(value.into()),
        "state" => options.states.push(variant(value)?),
        "template" => options.template = Some(value.into()),
        "sort" => options.sort = variant(value)?,
        "reverse" => options.reverse = parsed(value, FLAG)?,
        "limit" => options.limit = Some(parsed(value, COUNT)?),
        "usage" => options.usage = parsed(value, FLAG)?,
        _ => return Err(UNKNOWN.into()),
    }
    Ok(())
}

fn set_for_tree(options: &mut TreeOptions, name: &str, value: &str) -> Result<(), String> {
    match name {
        "label" => options.labels.push(value.into()),
        "min_score" => options.min_score = Some(parsed(value, "a number")?),
        "best" => options.best = Some(parsed(value, COUNT)?),
        "sizes" => options.sizes = parsed(value, FLAG)?,
        _ => return Err(UNKNOWN.into()),
    }
    Ok(())
}

/// Describes what `set_for_tree` takes.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "only its description is used")]
struct TreeQuery {
    /// NAME=VALUE, or NAME for any value. All must match.
    label: Option<Vec<String>>,
    min_score: Option<f64>,
    /// Only so many, with the highest scores.
    best: Option<usize>,
    /// With `false` the bytes are not counted, which is quicker.
    sizes: Option<bool>,
}

/// Every sandbox and checkpoint with its origin, oldest first. A filter keeps the ancestors of what it selects.
#[utoipa::path(get, path = "/tree", params(TreeQuery), responses((status = 200, body = [TreeNode])))]
pub async fn tree(daemon: Daemon, RawQuery(query): RawQuery) -> Answer<Json<Vec<TreeNode>>> {
    let options = read_query(query, set_for_tree)?;
    Ok(Json(daemon.list(move |engine| engine.tree_with(None, &options)).await?))
}

/// It and its descendants.
#[utoipa::path(get, path = "/tree", params(TreeQuery), responses((status = 200, body = [TreeNode])))]
pub async fn subtree(
    daemon: Daemon,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Answer<Json<Vec<TreeNode>>> {
    let options = read_query(query, set_for_tree)?;
    Ok(Json(daemon.list(move |engine| engine.tree_with(Some(&id), &options)).await?))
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
    let options = read_query(query, set_for_list)?;
    Ok(Json(daemon.list(move |engine| engine.list_with(&options)).await?.hide_values()))
}
