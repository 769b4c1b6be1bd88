//! Listings of sandboxes and snapshots, with their filters and pages.

use axum::Json;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use forkling_engine::{CheckpointInfo, SandboxInfo};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::describe::{self, ListedSandbox, ListedSnapshot, untagged};
use crate::daemon::Daemon;
use crate::http::{Problem, Result, query};

const PAGE: usize = 100;

/// `items` are in order, each with a key that sorts the same way. The token is the last key that was
/// sent, so pages neither skip nor repeat when things come and go between them.
pub(super) fn page(
    mut items: Vec<(String, impl Serialize)>,
    ascending: bool,
    limit: Option<usize>,
    after: Option<&str>,
) -> Result<Response> {
    let limit = limit.unwrap_or(PAGE);
    ensure!(limit > 0, Problem::invalid("limit must be at least 1"));
    if let Some(after) = after {
        let is_ours = after.split_once('_').is_some_and(|(time, _)| time.parse::<Timestamp>().is_ok());
        ensure!(is_ours, Problem::invalid("nextToken is not one that this daemon gave out"));
        items.retain(|(key, _)| if ascending { key.as_str() > after } else { key.as_str() < after });
    }
    items.sort_by(|a, b| if ascending { a.0.cmp(&b.0) } else { b.0.cmp(&a.0) });
    let next = (items.len() > limit).then(|| [("x-next-token", items[limit - 1].0.clone())]);
    Ok((next, Json(Vec::from_iter(items.into_iter().take(limit).map(|(_, item)| item)))).into_response())
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct SandboxQuery {
    metadata: String,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

fn select(all: &[SandboxInfo], query: &SandboxQuery) -> Result<Response> {
    let states: Vec<_> = query.state.as_deref().unwrap_or("running,paused").split(',').collect();
    if let Some(unknown) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(Problem::invalid(format!("{unknown:?} is not a state; use running or paused")));
    }
    let ascending = match query.order.as_deref() {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(other) => return Err(Problem::invalid(format!("{other:?} is not an order; use asc or desc"))),
    };
    let since =
        query.started_after.as_deref().map(str::parse::<Timestamp>).transpose().map_err(Problem::invalid)?;
    // The SDKs escape each name and value once more before they make the query.
    let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata: Vec<_> = form_urlencoded::parse(query.metadata.as_bytes())
        .map(|(name, value)| (unescape(&name), unescape(&value)))
        .collect();
    let matches = |info: &&SandboxInfo| {
        states.contains(&describe::state(info))
            && query.template.as_deref().is_none_or(|template| untagged(template) == info.template)
            && since
                .is_none_or(|since| info.created_at.parse().is_ok_and(|created: Timestamp| created >= since))
            && metadata.iter().all(|(name, value)| info.settings.metadata.get(name) == Some(value))
    };
    let keyed = |info: &SandboxInfo| (format!("{}_{}", info.created_at, info.id), describe::listed(info));
    page(all.iter().filter(matches).map(keyed).collect(), ascending, query.limit, query.next_token.as_deref())
}

/// Lists sandboxes. `X-Next-Token` names the next page.
#[utoipa::path(
    get, path = "/v2/sandboxes",
    params(SandboxQuery),
    responses((status = 200, body = [ListedSandbox])),
)]
pub async fn sandboxes(daemon: Daemon, uri: Uri) -> Result<Response> {
    let query = query(&uri)?;
    daemon.list(move |engine| Ok(select(&engine.list(), &query))).await?
}

/// The older listing, which has only running sandboxes and no pages.
#[utoipa::path(
    get, path = "/sandboxes",
    params(SandboxQuery),
    responses((status = 200, body = [ListedSandbox])),
)]
pub async fn running(daemon: Daemon, uri: Uri) -> Result<Response> {
    let query = SandboxQuery { state: Some("running".into()), limit: Some(usize::MAX), ..query(&uri)? };
    daemon.list(move |engine| Ok(select(&engine.list(), &query))).await?
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct SnapshotQuery {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// Lists snapshots.
#[utoipa::path(
    get, path = "/snapshots",
    params(SnapshotQuery),
    responses((status = 200, body = [ListedSnapshot])),
)]
pub async fn snapshots(daemon: Daemon, uri: Uri) -> Result<Response> {
    let SnapshotQuery { sandbox, name, limit, next_token } = query(&uri)?;
    let is_named = |info: &CheckpointInfo, wanted: &str| {
        let without_tag = info.name.as_deref().and_then(|name| name.split(':').next());
        [Some(info.id.as_str()), info.name.as_deref(), without_tag].contains(&Some(untagged(wanted)))
    };
    let mut all = daemon.list(|engine| Ok(engine.checkpoints())).await?;
    all.retain(|info| {
        sandbox.as_ref().is_none_or(|id| info.sandbox.as_str() == id)
            && name.as_ref().is_none_or(|name| is_named(info, name))
    });
    let items = all.iter().map(|info| (format!("{}_{}", info.sealed_at, info.id), describe::snapshot(info)));
    page(items.collect(), false, limit, next_token.as_deref())
}
