//! Follows links and wildcards within a root, be it a folder or an archive.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use super::wildcard::Pattern;

/// As many as Linux follows.
const MAX_LINKS: u32 = 40;

/// It is only ever asked about paths whose parents are not links.
pub trait Tree {
    /// Whether anything has this path.
    fn has(&self, path: &Path) -> bool;
    /// Where the path leads, if it is a symbolic link.
    fn link_target(&self, path: &Path) -> Option<PathBuf>;
    /// The names in a folder, in order. Anything else has none.
    fn names(&self, path: &Path) -> io::Result<Vec<OsString>>;
}

impl Tree for Path {
    fn has(&self, path: &Path) -> bool {
        fs::symlink_metadata(self.join(path)).is_ok()
    }

    fn link_target(&self, path: &Path) -> Option<PathBuf> {
        fs::read_link(self.join(path)).ok()
    }

    fn names(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let entries = match fs::read_dir(self.join(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }
}

/// The same place, named without links or dots. It need not exist.
pub fn resolve(tree: &(impl Tree + ?Sized), path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut rest = path.to_owned();
    let mut links = 0;
    'rest: loop {
        let mut parts = rest.components();
        while let Some(part) = parts.next() {
            match part {
                Component::RootDir => resolved.clear(),
                Component::ParentDir => _ = resolved.pop(),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    resolved.push(name);
                    let Some(target) = tree.link_target(&resolved) else { continue };
                    links += 1;
                    ensure!(links <= MAX_LINKS, "the links in {} form a loop", path.display());
                    resolved.pop();
                    rest = target.join(parts.as_path());
                    continue 'rest;
                }
            }
        }
        return Ok(resolved);
    }
}

/// Something that a source stands for.
pub struct Found {
    /// As it was asked for, which may be a link's name.
    pub name: OsString,
    /// Without links.
    pub path: PathBuf,
}

/// What COPY's sources stand for, in their order. Only one with wildcards may find nothing.
pub fn find(tree: &(impl Tree + ?Sized), sources: &[String]) -> io::Result<Vec<Found>> {
    let mut all = Vec::new();
    for source in sources {
        let mut found = vec![Found { name: OsString::new(), path: PathBuf::new() }];
        let mut has_wildcards = false;
        for part in source.split('/').filter(|part| !matches!(*part, "" | ".")) {
            let pattern = part.contains(['*', '?', '[', '\\']).then(|| Pattern::new(part)).flatten();
            has_wildcards |= pattern.is_some();
            for folder in std::mem::take(&mut found) {
                let mut names = vec![OsString::from(part)];
                if let Some(pattern) = &pattern {
                    names = tree.names(&folder.path)?;
                    names.retain(|name| name == part || pattern.matches(&name.to_string_lossy()));
                }
                for name in names {
                    let path = resolve(tree, &folder.path.join(&name))?;
                    found.extend(tree.has(&path).then_some(Found { name, path }));
                }
            }
        }
        if found.is_empty() && !has_wildcards {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("{source:?} does not exist")));
        }
        all.extend(found);
    }
    Ok(all)
}
