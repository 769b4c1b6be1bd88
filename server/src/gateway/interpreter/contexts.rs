//! Creates, lists, restarts and removes contexts, and reads what all of the interpreter's requests have in common.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use forkling_protocol::{ContextInfo, ContextOperation, Language, MAX_CONTEXTS, Reply, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::gateway::agent::{Conversation, Target, unexpected};
use crate::http::{Problem, Result};

/// More than an id and the longest path take.
const MAX_INFO: usize = 8192;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Creation {
    language: Option<String>,
    cwd: Option<String>,
}

async fn ask(target: &Target, operation: ContextOperation) -> Result<Conversation> {
    Conversation::open(target, Request::Context { operation, env: target.info.settings.variables() }).await
}

async fn start(target: &Target, operation: ContextOperation) -> Result<Json<ContextInfo>> {
    let Reply::Context(info) = ask(target, operation).await?.reply().await? else { return Err(unexpected()) };
    Ok(Json(info))
}

pub(super) async fn create(target: Target, body: Bytes) -> Result<Json<ContextInfo>> {
    let Creation { language, cwd } = parse(&body)?;
    let language = language_named(language.as_deref())?;
    start(&target, ContextOperation::Create { language, cwd: cwd.filter(|cwd| !cwd.is_empty()) }).await
}

pub(super) async fn restart(target: Target, Path(id): Path<String>) -> Result<Json<ContextInfo>> {
    start(&target, ContextOperation::Restart { id }).await
}

pub(super) async fn remove(target: Target, Path(id): Path<String>) -> Result<Json<()>> {
    ask(&target, ContextOperation::Remove { id }).await?.done().await.map(Json)
}

pub(super) async fn list(target: Target) -> Result<Json<Vec<ContextInfo>>> {
    let mut conversation = ask(&target, ContextOperation::List).await?;
    let mut infos = Vec::new();
    loop {
        let has_room = infos.len() < MAX_CONTEXTS + Language::ALL.len();
        let fits = |info: &ContextInfo| has_room && info.id.len() + info.cwd.len() <= MAX_INFO;
        match conversation.reply().await? {
            Reply::Context(info) if fits(&info) => infos.push(info),
            Reply::Done => return Ok(Json(infos)),
            _ => return Err(unexpected()),
        }
    }
}

pub(super) fn parse<T: DeserializeOwned>(body: &Bytes) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Problem::invalid(format!("bad request: {:.200}", error.to_string())))
}

pub(super) fn language_named(name: Option<&str>) -> Result<Language> {
    match name.unwrap_or_default().trim().to_lowercase().as_str() {
        "" | "python" => Ok(Language::Python),
        "javascript" | "js" => Ok(Language::Javascript),
        "typescript" | "ts" => Ok(Language::Typescript),
        "bash" => Ok(Language::Bash),
        "r" => Ok(Language::R),
        "java" => Ok(Language::Java),
        other => Err(Problem::unsupported(format!(
            "the language \"{other:.40}\"; it runs python, javascript, typescript, bash, r and java"
        ))),
    }
}
