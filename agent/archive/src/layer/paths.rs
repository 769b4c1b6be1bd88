//! Follows links within a root, be it a folder or an archive.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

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
