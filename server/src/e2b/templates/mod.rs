//! Templates as the SDKs see them. A template's name serves as its id.

pub mod builds;
mod request;

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use forkling_engine::{DEFAULT_TAG, Error, ErrorKind, TemplateInfo, is_built_in, split_template};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::describe::{ENVD_VERSION, untagged};
use super::listing::page;
use crate::daemon::Daemon;
use crate::http::Need::{Reader, User};
use crate::http::{Problem, Result, parse, query};

pub(super) fn routes() -> OpenApiRouter<Daemon> {
    OpenApiRouter::new()
        .routes(Reader.on(routes!(list)))
        .routes(Reader.on(routes!(inspect)))
        .routes(Reader.on(routes!(alias)))
        .routes(Reader.on(routes!(tags)))
        .routes(Reader.on(routes!(list_builds)))
        .routes(Reader.on(routes!(builds::status)))
        .routes(User.on(routes!(builds::request)))
        .routes(User.on(routes!(builds::start)))
        .routes(User.on(routes!(builds::link)))
        .routes(User.on(routes!(assign_tags, remove_tags)))
        .routes(User.on(routes!(remove)))
        .routes(User.on(routes!(remove_in_namespace)))
}

/// Oldest first, and at least one.
async fn builds_of(daemon: &Daemon, name: &str) -> Result<Vec<TemplateInfo>> {
    let mut all = daemon.list(|engine| engine.templates()).await?;
    all.retain(|info| info.name == name);
    if all.is_empty() { Err(Error::no_template(name).into()) } else { Ok(all) }
}

fn tag_names(info: &TemplateInfo) -> Vec<&str> {
    info.tags.iter().map(|tag| tag.name.as_str()).collect()
}

fn describe_build(info: &TemplateInfo) -> Value {
    let TemplateInfo { build, shape, built_at, .. } = info;
    json!({
        "buildID": build, "status": "ready", "tags": tag_names(info), "envdVersion": ENVD_VERSION,
        "createdAt": built_at, "updatedAt": built_at, "finishedAt": built_at,
        "cpuCount": shape.cpus, "memoryMB": shape.memory_bytes >> 20, "diskSizeMB": shape.disk_bytes >> 20,
    })
}

/// Both forms that the SDKs have of a template. Nothing counts its sandboxes.
fn describe(builds: &[TemplateInfo]) -> Value {
    let first = &builds[0];
    let last = &builds[builds.len() - 1];
    let default = builds.iter().find(|info| tag_names(info).contains(&DEFAULT_TAG));
    let TemplateInfo { name, build, shape, .. } = default.unwrap_or(last);
    let mut value = json!({
        "templateID": name, "names": [name], "aliases": [name], "public": false, "isDefault": false,
        "buildID": build, "buildStatus": "ready", "buildCount": builds.len(), "envdVersion": ENVD_VERSION,
        "createdAt": first.built_at, "updatedAt": last.built_at, "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0,
        "cpuCount": shape.cpus, "memoryMB": shape.memory_bytes >> 20, "diskSizeMB": shape.disk_bytes >> 20,
    });
    if let Some(info) = default {
        value["defaultBuild"] = describe_build(info);
    }
    value
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct ListQuery {
    limit: Option<usize>,
    next_token: Option<String>,
    statuses: Option<String>,
    tags: Option<String>,
}

/// Lists templates.
#[utoipa::path(get, path = "/v2/templates", params(ListQuery), responses((status = 200, body = [Object])))]
async fn list(daemon: Daemon, uri: Uri) -> Result<Response> {
    let ListQuery { limit, next_token, .. } = query(&uri)?;
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for info in daemon.list(|engine| engine.templates()).await? {
        by_name.entry(info.name.clone()).or_default().push(info);
    }
    let items =
        by_name.iter().map(|(name, builds)| (format!("{}_{name}", builds[0].built_at), describe(builds)));
    page(items.collect(), false, limit, next_token.as_deref())
}

/// Lists a template's builds.
#[utoipa::path(
    get, path = "/templates/{id}/builds",
    params(ListQuery),
    responses((status = 200, body = [Object])),
)]
async fn list_builds(daemon: Daemon, Path(name): Path<String>, uri: Uri) -> Result<Response> {
    let ListQuery { limit, next_token, statuses, tags } = query(&uri)?;
    let allows = |filter: &Option<String>, values: &[&str]| {
        filter.as_ref().is_none_or(|filter| filter.split(',').any(|wanted| values.contains(&wanted)))
    };
    let mut builds = builds_of(&daemon, &name).await?;
    builds.retain(|info| allows(&statuses, &["ready"]) && allows(&tags, &tag_names(info)));
    let items = builds.iter().map(|info| (format!("{}_{}", info.built_at, info.build), describe_build(info)));
    page(items.collect(), false, limit, next_token.as_deref())
}

/// Describes a template.
#[utoipa::path(get, path = "/v2/templates/{id}", responses((status = 200, body = Object)))]
async fn inspect(daemon: Daemon, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(describe(&builds_of(&daemon, &name).await?)))
}

/// Whether a template or a snapshot exists.
#[utoipa::path(get, path = "/templates/aliases/{id}", responses((status = 200, body = Object)))]
async fn alias(daemon: Daemon, Path(alias): Path<String>) -> Result<Json<Value>> {
    let name = alias.split(':').next().unwrap_or_default();
    let bare = untagged(&alias);
    if !is_built_in(bare) && daemon.catch_up_on(bare).await?.kept_checkpoint(bare).is_none() {
        let reference = alias.clone();
        match name == alias {
            true => drop(builds_of(&daemon, name).await?),
            false => drop(daemon.call(move |engine| engine.template(&reference)).await?),
        }
    }
    Ok(Json(json!({ "templateID": name, "public": is_built_in(name) })))
}

/// Removes a snapshot, or else a template with the builds that are under way for it.
#[utoipa::path(delete, path = "/templates/{id}", responses((status = 204)))]
async fn remove(daemon: Daemon, Path(parts): Path<Vec<String>>) -> Result<StatusCode> {
    let id = parts.join("/");
    if let Some(snapshot) = daemon.catch_up_on(untagged(&id)).await?.kept_checkpoint(untagged(&id)) {
        daemon.call(move |engine| engine.remove(&snapshot.id)).await?;
        return Ok(StatusCode::NO_CONTENT);
    }
    split_template(&id).map_err(|_| Error::no_template(&id))?;
    let was_building = daemon.builds.cancel(&daemon.qualify(&id));
    match daemon.call(move |engine| engine.remove_template(&id)).await {
        Err(error) if error.kind() != ErrorKind::NotFound || !was_building => Err(error.into()),
        _ => Ok(StatusCode::NO_CONTENT),
    }
}

/// The same, since some SDKs leave the slash in a name as it is.
#[utoipa::path(delete, path = "/templates/{id}/{name}", responses((status = 204)))]
async fn remove_in_namespace(daemon: Daemon, parts: Path<Vec<String>>) -> Result<StatusCode> {
    remove(daemon, parts).await
}

/// Lists a template's tags.
#[utoipa::path(get, path = "/templates/{id}/tags", responses((status = 200, body = [Object])))]
async fn tags(daemon: Daemon, Path(name): Path<String>) -> Result<Json<Vec<Value>>> {
    let builds = builds_of(&daemon, &name).await?;
    let tags = builds.iter().flat_map(|info| info.tags.iter().map(|tag| (&info.build, tag)));
    let described =
        tags.map(|(build, tag)| json!({ "tag": tag.name, "buildID": build, "createdAt": tag.assigned_at }));
    Ok(Json(described.collect()))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TagsRequest {
    /// `target` is another name for it.
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

fn parse_tags(body: &[u8]) -> Result<TagsRequest> {
    let request: TagsRequest = parse(body)?;
    if request.tags.is_empty() { Err(Problem::invalid("no tag is given")) } else { Ok(request) }
}

/// Gives a build more tags.
#[utoipa::path(post, path = "/templates/tags", request_body = TagsRequest, responses((status = 201, body = Object)))]
async fn assign_tags(daemon: Daemon, body: Bytes) -> Result<(StatusCode, Json<Value>)> {
    let TagsRequest { name, tags } = parse_tags(&body)?;
    let assigned = tags.clone();
    let info = daemon.call(move |engine| engine.tag_template(&name, &assigned)).await?;
    Ok((StatusCode::CREATED, Json(json!({ "tags": tags, "buildID": info.build }))))
}

/// Removes tags.
#[utoipa::path(delete, path = "/templates/tags", request_body = TagsRequest, responses((status = 204)))]
async fn remove_tags(daemon: Daemon, body: Bytes) -> Result<StatusCode> {
    let TagsRequest { name, tags } = parse_tags(&body)?;
    builds_of(&daemon, &name).await?;
    for tag in tags {
        let reference = format!("{name}:{tag}");
        match daemon.call(move |engine| engine.remove_template(&reference)).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
    }
    Ok(StatusCode::NO_CONTENT)
}
