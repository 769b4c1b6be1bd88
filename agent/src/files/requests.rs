//! Serves file operations, with root's rights on behalf of a user, who owns what they make.

use std::fs::{self, File};

use forkling_protocol::{Reply, TreeOperation, TreeRequest};

use super::details::{Describer, walk};
use super::paths::{make_folders, make_parents, not_found, remove};
use super::transfer;
use super::watch::{self, Watchers};
use crate::answer::{Context, Result, reply, unsupported};
use crate::users;

pub fn handle(watchers: &Watchers, connection: &File, request: TreeRequest) -> Result<()> {
    let TreeRequest { path: given, owner, operation } = request;
    // An empty path stands for the home folder, which a forgotten argument must not cost.
    let is_destructive = matches!(operation, TreeOperation::Remove | TreeOperation::Move { .. });
    ensure!(!(is_destructive && given.is_empty()), Invalid, "the path is empty");
    let owner = users::find_or_default(owner.as_deref())?;
    let mut path = owner.locate(&given);
    let cannot = |verb| format!("cannot {verb} {}", path.display());
    match operation {
        TreeOperation::Describe => {}
        TreeOperation::Walk { depth } => return walk(connection, &path, depth),
        TreeOperation::Download => return transfer::download(connection, &path, 0),
        TreeOperation::DownloadFrom { offset } => return transfer::download(connection, &path, offset),
        TreeOperation::Upload { metadata } => transfer::upload(connection, &path, &owner, &metadata)?,
        TreeOperation::Replace { mode } => return transfer::replace(connection, &given, &owner, mode),
        TreeOperation::Pack => return transfer::pack(connection, &given, &owner),
        TreeOperation::Unpack { name } => {
            return transfer::unpack(connection, &given, &owner, name.as_deref());
        }
        TreeOperation::MakeDir if path.is_dir() => return reply(connection, &Reply::Done),
        TreeOperation::MakeDir => make_folders(&path, &owner).context(cannot("create"))?,
        TreeOperation::Move { to } => {
            let to = owner.locate(&to);
            fs::symlink_metadata(&path)
                .and_then(|_| make_parents(&to, &owner))
                .and_then(|()| fs::rename(&path, &to))
                .context(format_args!("{} to {}", cannot("move"), to.display()))?;
            path = to;
        }
        TreeOperation::Remove => {
            remove(&path).context(cannot("remove"))?;
            return reply(connection, &Reply::Done);
        }
        TreeOperation::Watch(options) => return watch::stream(connection, path, options),
        TreeOperation::CreateWatcher(options) => {
            return reply(connection, &Reply::Watcher { id: watchers.create(path, options)? });
        }
        TreeOperation::Unknown => return Err(unsupported()),
    }
    let details = Describer::new().describe(&path).map_err(|error| not_found(error, &path))?;
    reply(connection, &Reply::Details(details))
}
