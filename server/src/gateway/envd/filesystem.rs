//! Describes, lists, makes, moves and removes files and folders.

use forkling_protocol::{Reply, TreeOperation};
use serde::Deserialize;
use serde_json::json;

use super::connect::Call;
use super::entry::entry;
use super::fault::Fault;
use super::list::gather;
use crate::gateway::agent::{Conversation, unexpected};
use crate::http::problem::Result;

async fn ask(call: &Call, path: String, operation: TreeOperation) -> Result<Reply> {
    Conversation::ask(&call.target, call.on_path(path, operation)).await
}

fn answer(reply: Reply) -> Result<String> {
    let Reply::Details(details) = reply else { return Err(unexpected()) };
    Ok(json!({ "entry": entry(&details) }).to_string())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct At {
    path: String,
}

pub(super) async fn stat(call: Call, At { path }: At) -> Result<String> {
    answer(ask(&call, path, TreeOperation::Describe).await?)
}

pub(super) async fn make_dir(call: Call, At { path }: At) -> Result<String, Fault> {
    match ask(&call, path.clone(), TreeOperation::MakeDir).await? {
        Reply::Done => Err(Fault::already_exists(format!("the directory {path} already exists"))),
        reply => Ok(answer(reply)?),
    }
}

pub(super) async fn remove(call: Call, At { path }: At) -> Result<String> {
    call.perform(call.on_path(path, TreeOperation::Remove)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Move {
    source: String,
    destination: String,
}

pub(super) async fn rename(call: Call, Move { source, destination }: Move) -> Result<String> {
    answer(ask(&call, source, TreeOperation::Move { to: destination }).await?)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListDir {
    path: String,
    depth: u32,
}

pub(super) async fn list(call: Call, ListDir { path, depth }: ListDir) -> Result<String> {
    let conversation = call.open(call.on_path(path, TreeOperation::Walk { depth: depth.max(1) })).await?;
    let convert = |reply| if let Reply::Details(details) = reply { Some(entry(&details)) } else { None };
    gather(conversation, "entries", convert).await
}
