//! Creates, lists, restarts and removes contexts.

use axum::body::Bytes;
use axum::extract::Path;
use axum::{Extension, Json};
use forkling_protocol::{ContextInfo, ContextOperation, Language, MAX_CONTEXTS, Reply, Request};
use serde::Deserialize;

use super::request;
use crate::gateway::agent::{Conversation, unexpected};
use crate::gateway::target::Target;
use crate::http::problem::Result;

/// More than an id and the longest path take.
const MAX_INFO: usize = 8192;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Creation {
    language: Option<String>,
    cwd: Option<String>,
}

async fn ask(target: &Target, operation: ContextOperation) -> Result<Conversation> {
    Conversation::open(target, Request::Context { operation, env: target.info.settings.env.clone() }).await
}

async fn start(target: &Target, operation: ContextOperation) -> Result<Json<ContextInfo>> {
    let Reply::Context(info) = ask(target, operation).await?.reply().await? else { return Err(unexpected()) };
    Ok(Json(info))
}

pub(super) async fn create(Extension(target): Extension<Target>, body: Bytes) -> Result<Json<ContextInfo>> {
    let Creation { language, cwd } = request::parse(&body)?;
    let language = request::language(language.as_deref())?;
    start(&target, ContextOperation::Create { language, cwd: cwd.filter(|cwd| !cwd.is_empty()) }).await
}

pub(super) async fn restart(
    Extension(target): Extension<Target>,
    Path(id): Path<String>,
) -> Result<Json<ContextInfo>> {
    start(&target, ContextOperation::Restart { id }).await
}

pub(super) async fn remove(Extension(target): Extension<Target>, Path(id): Path<String>) -> Result<Json<()>> {
    ask(&target, ContextOperation::Remove { id }).await?.done().await.map(Json)
}

pub(super) async fn list(Extension(target): Extension<Target>) -> Result<Json<Vec<ContextInfo>>> {
    let mut conversation = ask(&target, ContextOperation::List).await?;
    let mut infos = Vec::new();
    loop {
        let has_room = infos.len() < MAX_CONTEXTS + Language::ALL.len();
        match conversation.reply().await? {
            Reply::Context(info) if has_room && info.id.len() + info.cwd.len() <= MAX_INFO => {
                infos.push(info)
            }
            Reply::Done => return Ok(Json(infos)),
            _ => return Err(unexpected()),
        }
    }
}
