//! What a COPY takes from a tree, and under which names.

use std::io;
use std::path::{Path, PathBuf};

use forkling_protocol::Choice;

use super::paths::{Tree, resolve};
use super::wildcard::Pattern;
use crate::error::invalid;

/// Something that a source stands for.
#[derive(Clone, Default)]
pub struct Found {
    /// As it was asked for, which may be by way of links. It starts at the source's `/./`, if that has one.
    asked: PathBuf,
    /// Without links.
    pub path: PathBuf,
}

/// A [`Choice`] in one tree.
pub struct Chosen {
    /// In the order of the sources.
    pub found: Vec<Found>,
    parents: bool,
    exclude: Vec<Pattern>,
}

impl Chosen {
    /// Only a source with wildcards may find nothing.
    pub fn new(
        tree: &(impl Tree + ?Sized),
        Choice { sources, parents, exclude }: &Choice,
    ) -> io::Result<Self> {
        let pattern = |text: &String| {
            let clean = text.trim_start_matches("./").trim_matches('/');
            Pattern::new(clean).ok_or_else(|| invalid(format!("{text:?} is not a pattern")))
        };
        let exclude = exclude.iter().map(pattern).collect::<io::Result<_>>()?;
        let found =
            sources.iter().map(|source| find(tree, source, *parents)).collect::<io::Result<Vec<_>>>()?;
        Ok(Self { found: found.concat(), parents: *parents, exclude })
    }

    /// Whether all goes into the destination even if it is one file, given how many `other` files there are.
    pub fn needs_folder(&self, other: usize) -> bool {
        self.parents || !self.exclude.is_empty() || self.found.len() + other != 1
    }

    /// Its name in the selection. A folder has none, since it stands for its contents, unless parents are kept.
    pub fn name_of(&self, found: &Found, is_folder: bool) -> PathBuf {
        match (self.parents, is_folder) {
            (true, _) => found.asked.clone(),
            (false, true) => PathBuf::new(),
            (false, false) => found.asked.file_name().unwrap_or_default().into(),
        }
    }

    /// Whether a name in the selection, or a folder above it, is left out.
    pub fn excludes(&self, name: &Path) -> bool {
        let names = name.ancestors().map(Path::to_string_lossy).filter(|name| !name.is_empty());
        !self.exclude.is_empty() && { names }
            .any(|name| self.exclude.iter().any(|pattern| pattern.matches(&name)))
    }
}

/// With `parents`, `**` stands for any folders.
fn find(tree: &(impl Tree + ?Sized), source: &str, parents: bool) -> io::Result<Vec<Found>> {
    let mut found = vec![Found::default()];
    let mut has_wildcards = false;
    // A last `**` adds nothing to the folder before it.
    let parts = source.strip_suffix("/**").filter(|_| parents).unwrap_or(source).split('/');
    for part in parts.filter(|part| !part.is_empty()) {
        let pattern = part.contains(['*', '?', '[', '\\']).then(|| Pattern::new(part)).flatten();
        has_wildcards |= pattern.is_some();
        for folder in std::mem::take(&mut found) {
            if part == "." {
                found.push(if parents { Found { asked: PathBuf::new(), ..folder } } else { folder });
            } else if part == "**" && parents {
                add_folders(tree, folder, &mut found)?;
            } else {
                let mut names = vec![part.into()];
                if let Some(pattern) = &pattern {
                    names = tree.names(&folder.path)?;
                    names.retain(|name| name == part || pattern.matches(&name.to_string_lossy()));
                }
                for name in names {
                    let path = resolve(tree, &folder.path.join(&name))?;
                    let above = || folder.asked.parent().unwrap_or(&folder.asked).to_owned();
                    let asked = if name == ".." { above() } else { folder.asked.join(name) };
                    found.extend(tree.has(&path).then_some(Found { asked, path }));
                }
            }
        }
    }
    if found.is_empty() && !has_wildcards {
        return Err(io::Error::new(io::ErrorKind::NotFound, format!("{source:?} does not exist")));
    }
    Ok(found)
}

/// Adds `top` and the folders beneath it that hold something. Links are not followed.
fn add_folders(tree: &(impl Tree + ?Sized), top: Found, found: &mut Vec<Found>) -> io::Result<()> {
    let mut pending = vec![top];
    while let Some(folder) = pending.pop() {
        let names = tree.names(&folder.path)?;
        let inside = |name| Found { asked: folder.asked.join(name), path: folder.path.join(name) };
        pending
            .extend(names.iter().rev().map(inside).filter(|child| tree.link_target(&child.path).is_none()));
        found.extend((!names.is_empty()).then_some(folder));
    }
    Ok(())
}
