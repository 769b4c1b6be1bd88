//! The SDKs' file system service: describes, lists, makes, moves, removes and watches files and folders.

use forkling_protocol::{Change, ChangeKind, Details, Reply, Request, TreeOperation, WatchOptions};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Call, Messages};
use super::envelope::Fault;
use super::list::gather;
use crate::gateway::agent::{Conversation, unexpected};
use crate::http::Result;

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

/// Protobuf's timestamps begin with the year 1, and the SDKs refuse a whole listing for one that is earlier.
const EARLIEST_SECOND: i64 = -62_135_596_800;

pub(super) fn base_name(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(path)
}

/// A file's details in the SDKs' form.
fn entry(details: &Details) -> Value {
    let (kind, letter) = match FileType::from_raw_mode(details.mode) {
        FileType::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileType::Symlink => ("FILE_TYPE_SYMLINK", 'l'),
        // The SDKs leave an entry of no known type out of their listings.
        FileType::Fifo => ("FILE_TYPE_FILE", 'p'),
        FileType::Socket => ("FILE_TYPE_FILE", 's'),
        FileType::CharacterDevice => ("FILE_TYPE_FILE", 'c'),
        FileType::BlockDevice => ("FILE_TYPE_FILE", 'b'),
        FileType::RegularFile | FileType::Unknown => ("FILE_TYPE_FILE", '-'),
    };
    let right = |(at, letter)| if details.mode & (0o400u32 >> at) == 0 { '-' } else { letter };
    let rights = (0u32..).zip("rwxrwxrwx".chars()).map(right);
    let second = details.modified_unix_seconds.clamp(EARLIEST_SECOND, Timestamp::MAX.as_second());
    let modified = Timestamp::new(second, details.modified_nanos.min(999_999_999).cast_signed());
    json!({
        "name": base_name(&details.path),
        "type": kind,
        "path": details.path,
        "size": details.size.min(i64::MAX.cast_unsigned()).to_string(),
        "mode": details.mode & 0o777,
        "permissions": std::iter::once(letter).chain(rights).collect::<String>(),
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": modified.unwrap_or_default().to_string(),
        "isSymlink": details.link_target.is_some(),
        "symlinkTarget": details.link_target,
        "metadata": details.metadata,
    })
}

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

pub(super) async fn watch(call: Call, watch: Watch) -> Result<Messages> {
    let mut conversation = watch.begin(&call, TreeOperation::Watch).await?;
    conversation.done().await?;
    let events = stream::try_unfold(conversation, |mut conversation| async move {
        let event = event(conversation.reply().await?).ok_or_else(unexpected)?;
        Ok(Some((json!({ "filesystem": event }).to_string(), conversation)))
    });
    Ok(stream::iter([Ok(json!({ "start": {} }).to_string())]).chain(events).boxed())
}

pub(super) async fn create_watcher(call: Call, watch: Watch) -> Result<String> {
    let reply = watch.begin(&call, TreeOperation::CreateWatcher).await?.reply().await?;
    let Reply::Watcher { id } = reply else { return Err(unexpected()) };
    Ok(json!({ "watcherId": id }).to_string())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Watcher {
    #[serde(rename = "watcherId", alias = "watcher_id")]
    id: String,
}

pub(super) async fn poll_watcher(call: Call, Watcher { id }: Watcher) -> Result<String> {
    gather(call.open(Request::PollWatcher { id }).await?, "events", event).await
}

pub(super) async fn remove_watcher(call: Call, Watcher { id }: Watcher) -> Result<String> {
    call.perform(Request::RemoveWatcher { id }).await
}
