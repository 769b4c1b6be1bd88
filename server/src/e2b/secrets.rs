//! Secrets, as the SDKs make them: bound to no host, and so sent only by a sandbox's header rules.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use forkling_engine::{SecretInfo, SecretOptions};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::listing::page;
use crate::daemon::Daemon;
use crate::http::{Need, Result, parse, query};

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct NewSecret {
    /// An update has none.
    name: String,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: bool,
}

impl NewSecret {
    fn options(self) -> SecretOptions {
        let mut options = SecretOptions::default();
        options.value = self.value;
        options.metadata = self.metadata;
        options.randomized_placeholder = self.randomized_placeholder;
        options
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SecretMetadata {
    #[serde(rename = "secretID")]
    id: String,
    name: String,
    current_version: u64,
    metadata: BTreeMap<String, String>,
    created_at: String,
    updated_at: String,
    randomized_placeholder: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    placeholder: Option<String>,
}

fn described(info: SecretInfo, with_placeholder: bool) -> SecretMetadata {
    let SecretInfo {
        id,
        name,
        placeholder,
        randomized_placeholder,
        metadata,
        version,
        created_at,
        updated_at,
        ..
    } = info;
    let placeholder = with_placeholder.then_some(placeholder);
    SecretMetadata {
        id,
        name,
        current_version: version,
        metadata,
        created_at,
        updated_at,
        randomized_placeholder,
        placeholder,
    }
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Paging {
    limit: Option<usize>,
    next_token: Option<String>,
}

/// Lists secrets. `X-Next-Token` names the next page.
#[utoipa::path(get, path = "/secrets", params(Paging), responses((status = 200, body = [SecretMetadata])))]
pub async fn list(daemon: Daemon, uri: Uri) -> Result<Response> {
    let Paging { limit, next_token } = query(&uri)?;
    let keyed =
        |info: SecretInfo| (format!("{}_{}", info.created_at, info.id), described(info, daemon.may_write()));
    page(daemon.engine.secrets().into_iter().map(keyed).collect(), false, limit, next_token.as_deref())
}

/// Makes a secret.
#[utoipa::path(post, path = "/secrets", request_body = NewSecret, responses((status = 201, body = SecretMetadata)))]
pub async fn create(daemon: Daemon, body: Bytes) -> Result<(StatusCode, Json<SecretMetadata>)> {
    let request: NewSecret = parse(&body)?;
    let info =
        daemon.call(move |engine| engine.create_secret(&request.name.clone(), request.options())).await?;
    Ok((StatusCode::CREATED, Json(described(info, true))))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Detail {
    include_placeholder: Option<bool>,
}

/// Describes a secret.
#[utoipa::path(get, path = "/secrets/{id}", params(Detail), responses((status = 200, body = SecretMetadata)))]
pub async fn inspect(daemon: Daemon, Path(id): Path<String>, uri: Uri) -> Result<Json<SecretMetadata>> {
    let Detail { include_placeholder } = query(&uri)?;
    if include_placeholder == Some(true) {
        Need::User.check(&daemon.caller, "a placeholder")?;
    }
    Ok(Json(described(daemon.engine.secret(&id)?, include_placeholder.unwrap_or(daemon.may_write()))))
}

/// Gives a secret its next value.
#[utoipa::path(post, path = "/secrets/{id}", request_body = NewSecret, responses((status = 200, body = SecretMetadata)))]
pub async fn update(daemon: Daemon, Path(id): Path<String>, body: Bytes) -> Result<Json<SecretMetadata>> {
    let options = parse::<NewSecret>(&body)?.options();
    Ok(Json(described(daemon.call(move |engine| engine.update_secret(&id, options)).await?, false)))
}

/// Deletes a secret.
#[utoipa::path(delete, path = "/secrets/{id}", responses((status = 204)))]
pub async fn remove(daemon: Daemon, Path(id): Path<String>) -> Result<StatusCode> {
    daemon.call(move |engine| engine.remove_secret(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}
