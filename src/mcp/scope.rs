//! Which sandboxes and checkpoints a model may reach: those that it made, and those that it was given.
//!
//! What it makes is noted as an empty file, `mcp/SCOPE/ID` in the home, so that a later connection finds it again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use forkling_engine::{CreateOptions, TreeNode};

use crate::arguments::McpArguments;
use crate::sandboxes;
use crate::session::Session;

/// The metadata key by which a create tells a sandbox of its own from another that had the name already.
pub const MADE_BY: &str = "mcp-scope";

pub struct Scope {
    name: String,
    folder: PathBuf,
    granted: HashSet<String>,
    reaches_all: bool,
}

/// The id and the name of a sandbox or a checkpoint.
type Entry = (String, Option<String>);

impl Scope {
    pub fn open(session: &Session, McpArguments { scope, grant, all }: McpArguments) -> Result<Self> {
        let is_plain = scope.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let fits = (1..64).contains(&scope.len());
        ensure!(is_plain && fits, "{scope:?} cannot be a scope: use up to 63 letters, digits, '_' and '-'");
        let entries = if grant.is_empty() { Vec::new() } else { list(session)? };
        let find = |reference: &String| {
            let id = select(&entries, reference)?;
            id.with_context(|| format!("there is no sandbox or checkpoint {reference:?} to grant"))
        };
        let granted = grant.iter().map(find).collect::<Result<_>>()?;
        let folder = session.home.path().join("mcp").join(&scope);
        Ok(Self { name: scope, folder, granted, reaches_all: all })
    }

    /// `id` must come from the daemon, since it is used as a file name.
    fn contains(&self, id: &str) -> bool {
        self.reaches_all || self.granted.contains(id) || self.folder.join(id).exists()
    }

    /// The id that `reference` stands for. What is out of reach looks the same as what does not exist.
    pub fn find(&self, session: &Session, reference: &str) -> Result<String> {
        let mut entries = list(session)?;
        entries.retain(|(id, _)| self.contains(id));
        let missing =
            || format!("there is no sandbox or checkpoint {reference:?} among yours; `tree` lists them");
        select(&entries, reference)?.with_context(missing)
    }

    /// Starts a sandbox, or finds the one in reach that has its name. Returns its id.
    pub fn create(&self, session: &Session, mut options: CreateOptions) -> Result<String> {
        options.settings.metadata.insert(MADE_BY.to_owned(), self.name.clone());
        let (_, sandbox) = sandboxes::start(session, options)?;
        if sandbox.settings.metadata.get(MADE_BY) == Some(&self.name) {
            self.add(sandbox.id.as_str())?;
        }
        ensure!(self.contains(sandbox.id.as_str()), "that name is taken; choose another");
        Ok(sandbox.id.to_string())
    }

    pub fn add(&self, id: &str) -> Result<()> {
        let noted = fs::create_dir_all(&self.folder).and_then(|()| File::create(self.folder.join(id)));
        noted.map(drop).with_context(|| format!("cannot note {id} in {}", self.folder.display()))
    }

    /// Deletes the sandbox or checkpoint, and the note of it.
    pub fn remove(&self, session: &Session, id: &str) -> Result<()> {
        session.client()?.remove(id)?;
        let failure = || format!("{id} is removed, but its note in {} is not", self.folder.display());
        match fs::remove_file(self.folder.join(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(failure),
        }
    }

    /// The nodes in reach, with no mention of any other.
    pub fn tree(&self, session: &Session, root: Option<&str>) -> Result<Vec<TreeNode>> {
        let mut nodes = session.client()?.tree(root)?;
        nodes.retain(|node| self.contains(&node.id));
        for node in &mut nodes {
            node.head.take_if(|head| !self.contains(head));
        }
        Ok(nodes)
    }
}

fn list(session: &Session) -> Result<Vec<Entry>> {
    if !session.is_in_use() {
        return Ok(Vec::new());
    }
    let client = session.client()?;
    let sandboxes = client.list()?.into_iter().map(|info| (info.id.to_string(), info.name));
    Ok(sandboxes.chain(client.checkpoints()?.into_iter().map(|info| (info.id, info.name))).collect())
}

/// Finds an id as the daemon does: by the whole of it, else by a name, else by its start.
fn select(entries: &[Entry], reference: &str) -> Result<Option<String>> {
    let by_id = entries.iter().find(|(id, _)| id == reference);
    let by_name = || entries.iter().find(|(_, name)| name.as_deref() == Some(reference));
    if let Some((id, _)) = by_id.or_else(by_name) {
        return Ok(Some(id.clone()));
    }
    let mut started = entries.iter().filter(|(id, _)| !reference.is_empty() && id.starts_with(reference));
    let found = started.next().map(|(id, _)| id.clone());
    ensure!(started.next().is_none(), "{reference:?} starts several ids; give more of it");
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::select;

    #[test]
    fn a_name_comes_before_the_start_of_an_id() {
        let entries = [("ab12".to_owned(), None), ("ab34".to_owned(), Some("ab1".to_owned()))];
        let found = ["ab12", "ab1", "ab3", "", "../x"].map(|reference| select(&entries, reference).unwrap());
        assert_eq!(
            found.each_ref().map(Option::as_deref),
            [Some("ab12"), Some("ab34"), Some("ab34"), None, None]
        );
        assert!(select(&entries, "ab").is_err());
    }
}
