//! Changes in a folder, as a stream or from a watcher that lives in the agent.

use forkling_protocol::{Change, ChangeKind, Reply, Request, TreeOperation, WatchOptions};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Call, Messages};
use super::entry::entry;
use super::list::gather;
use crate::gateway::agent::{Conversation, unexpected};
use crate::http::problem::Result;

pub(super) const KEEP_ALIVE: &str = r#"{"keepalive":{}}"#;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Watch {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    /// A guest has no network, so there is no such mount to refuse.
    #[serde(rename = "allowNetworkMounts", alias = "allow_network_mounts")]
    _allow_network_mounts: bool,
}

impl Watch {
    async fn begin(self, call: &Call, operation: fn(WatchOptions) -> TreeOperation) -> Result<Conversation> {
        let options = WatchOptions { recursive: self.recursive, with_details: self.include_entry };
        call.open(call.on_path(self.path, operation(options))).await
    }
}

fn event(reply: Reply) -> Option<Value> {
    let Reply::Change(Change { name, kind, details }) = reply else { return None };
    let kind = match kind {
        ChangeKind::Created => "EVENT_TYPE_CREATE",
        ChangeKind::Written => "EVENT_TYPE_WRITE",
        ChangeKind::Removed => "EVENT_TYPE_REMOVE",
        ChangeKind::MovedAway => "EVENT_TYPE_RENAME",
        ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
        ChangeKind::Unknown => "EVENT_TYPE_UNSPECIFIED",
    };
    Some(json!({ "name": name, "type": kind, "entry": details.as_ref().map(entry) }))
}

pub(super) async fn stream(call: Call, watch: Watch) -> Result<Messages> {
    let mut conversation = watch.begin(&call, TreeOperation::Watch).await?;
    conversation.done().await?;
    let events = stream::try_unfold(conversation, |mut conversation| async move {
        let event = event(conversation.reply().await?).ok_or_else(unexpected)?;
        Ok(Some((json!({ "filesystem": event }).to_string(), conversation)))
    });
    Ok(stream::iter([Ok(json!({ "start": {} }).to_string())]).chain(events).boxed())
}

pub(super) async fn create(call: Call, watch: Watch) -> Result<String> {
    match watch.begin(&call, TreeOperation::CreateWatcher).await?.reply().await? {
        Reply::Watcher { id } => Ok(json!({ "watcherId": id }).to_string()),
        _ => Err(unexpected()),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Watcher {
    #[serde(rename = "watcherId", alias = "watcher_id")]
    id: String,
}

pub(super) async fn poll(call: Call, Watcher { id }: Watcher) -> Result<String> {
    gather(call.open(Request::PollWatcher { id }).await?, "events", event).await
}

pub(super) async fn remove(call: Call, Watcher { id }: Watcher) -> Result<String> {
    call.perform(Request::RemoveWatcher { id }).await
}
