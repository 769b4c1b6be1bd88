//! Which files a comparison looks at: those under its roots, less what is excluded or what Git ignores.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use forkling_protocol::Surveyed;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::FileType;

use super::files::{Files, escape, kind, unescape};
use super::index;
use crate::Result;

const MAX_RULES: u64 = 1 << 20;
/// For all the rules on one side, since matchers take far more memory than their text.
const MAX_ALL_RULES: usize = 4 << 20;
const MAX_INDEX: u64 = 256 << 20;

/// Files by their absolute paths.
pub(super) type Listing<'a> = BTreeMap<&'a str, &'a Surveyed>;

pub(crate) struct Selection {
    pub roots: Vec<String>,
    exclude: Gitignore,
    gitignore: bool,
}

fn is_folder(file: &Surveyed) -> bool {
    kind(file) == FileType::Directory
}

impl Selection {
    pub fn new(paths: &[String], exclude: &[String], gitignore: bool) -> Result<Self> {
        if let Some(path) = paths.iter().find(|path| !path.starts_with('/')) {
            return Err(invalid!("{path:?} is not an absolute path"));
        }
        let tidy = |path: &String| PathBuf::from_iter(Path::new(path)).display().to_string();
        let roots = if paths.is_empty() { vec!["/".to_owned()] } else { paths.iter().map(tidy).collect() };
        let mut patterns = GitignoreBuilder::new("");
        let refuse = |error| invalid!("cannot exclude that: {error}");
        for pattern in exclude {
            patterns.add_line(None, pattern.strip_prefix("./").unwrap_or(pattern)).map_err(refuse)?;
        }
        Ok(Self { roots, exclude: patterns.build().map_err(refuse)?, gitignore })
    }

    /// A pattern with a slash in it starts at a root, or at the top of the disk.
    fn is_excluded(&self, path: &str, file: &Surveyed) -> bool {
        let path = unescape(path);
        self.roots.iter().map(|root| unescape(root)).any(|root| {
            // What lies above a root is not matched, or `tmp` would exclude all of /tmp/repo.
            let within = path.ancestors().take_while(|at| at.starts_with(&root) && *at != root);
            let mut matches = within.flat_map(|at| {
                let starts =
                    [&*root, Path::new("/")].into_iter().filter_map(|start| at.strip_prefix(start).ok());
                let is_folder = at != path || is_folder(file);
                starts.map(move |relative| self.exclude.matched(relative, is_folder))
            });
            matches.find(|matched| !matched.is_none()).is_some_and(|matched| matched.is_ignore())
        })
    }

    /// As `git add --all` would take the first side and then the second, which goes on tracking what the first had.
    pub(super) fn apply<'a>(&self, old: &'a dyn Files, new: &'a dyn Files) -> Result<[Listing<'a>; 2]> {
        let first = self.list(old, &Listing::new())?;
        let second = self.list(new, &first)?;
        Ok([first, second])
    }

    fn list<'a>(&self, side: &'a dyn Files, earlier: &Listing<'_>) -> Result<Listing<'a>> {
        let mut git = self.gitignore.then(|| GitRules::new(side));
        let mut listing = Listing::new();
        for (path, file) in side.all() {
            if !self.exclude.is_empty() && self.is_excluded(path, file) {
                continue;
            }
            let is_ignored = match &mut git {
                Some(git) if !earlier.contains_key(path.as_str()) => {
                    git.ignores(&unescape(path), is_folder(file))?
                }
                _ => false,
            };
            if !is_ignored {
                listing.insert(path, file);
            }
        }
        Ok(listing)
    }
}

/// What Git knows of one folder.
#[derive(Default)]
struct Folder {
    /// Nothing in it counts, unless that is tracked.
    is_ignored: bool,
    /// Whether it is the top of a work tree, which rules from above do not reach.
    is_top: bool,
    /// The strongest first.
    rules: Vec<Gitignore>,
}

struct GitRules<'a> {
    side: &'a dyn Files,
    folders: HashMap<PathBuf, Folder>,
    /// With the folders that lead to them.
    tracked: HashSet<PathBuf>,
    rule_bytes: usize,
}

impl<'a> GitRules<'a> {
    fn new(side: &'a dyn Files) -> Self {
        Self { side, folders: HashMap::new(), tracked: HashSet::new(), rule_bytes: 0 }
    }

    fn ignores(&mut self, path: &Path, is_folder: bool) -> Result<bool> {
        let unknown = path.ancestors().skip(1).take_while(|folder| !self.folders.contains_key(*folder));
        for folder in Vec::from_iter(unknown).into_iter().rev() {
            let known = self.load(folder)?;
            self.folders.insert(folder.to_owned(), known);
        }
        Ok(self.matches(path, is_folder) && !self.tracked.contains(path))
    }

    /// The folders above `path` must be loaded.
    fn matches(&self, path: &Path, is_folder: bool) -> bool {
        let above = path.ancestors().skip(1).map(|folder| (folder, &self.folders[folder]));
        if path.ends_with(".git") || above.clone().next().is_some_and(|(_, parent)| parent.is_ignored) {
            return true;
        }
        for (folder, known) in above {
            let relative = path.strip_prefix(folder).expect("it is an ancestor");
            let mut matches = known.rules.iter().map(|rules| rules.matched(relative, is_folder));
            if let Some(decisive) = matches.find(|matched| !matched.is_none()) {
                return decisive.is_ignore();
            }
            if known.is_top {
                break;
            }
        }
        false
    }

    fn load(&mut self, folder: &Path) -> Result<Folder> {
        if self.matches(folder, true) {
            // A repository inside an ignored folder counts if the comparison was asked to start in it.
            let is_above_roots = !self.side.all().contains_key(&escape(folder));
            let is_root =
                folder.parent().is_some_and(|parent| !self.side.all().contains_key(&escape(parent)));
            if !(is_above_roots || is_root) || self.git_folder(folder)?.is_none() {
                return Ok(Folder { is_ignored: true, ..Folder::default() });
            }
        }
        let mut known = Folder::default();
        known.rules.extend(self.rules(&folder.join(".gitignore"))?);
        if let Some(git) = self.git_folder(folder)? {
            known.is_top = true;
            let common = self.link(&git.join("commondir"), "")?.unwrap_or_else(|| git.clone());
            known.rules.extend(self.rules(&common.join("info/exclude"))?);
            self.note_tracked(folder, &git.join("index"))?;
        }
        Ok(known)
    }

    /// `.git`, or where that leads in a submodule or a further work tree.
    fn git_folder(&self, folder: &Path) -> Result<Option<PathBuf>> {
        let git = folder.join(".git");
        match self.side.kind_of(&escape(&git))? {
            Some(FileType::Directory) => Ok(Some(git)),
            _ => self.link(&git, "gitdir: "),
        }
    }

    fn read(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
        let path = escape(path);
        let is_file = self.side.kind_of(&path)? == Some(FileType::RegularFile);
        is_file.then(|| self.side.contents(&path, limit)).transpose()
    }

    /// The path that a file of Git's names after `prefix`.
    fn link(&self, file: &Path, prefix: &str) -> Result<Option<PathBuf>> {
        let text = self.read(file, MAX_RULES)?;
        let target = text.as_ref().and_then(|text| text.trim_ascii_end().strip_prefix(prefix.as_bytes()));
        Ok(target.zip(file.parent()).map(|(target, folder)| folder.join(OsStr::from_bytes(target))))
    }

    fn rules(&mut self, file: &Path) -> Result<Option<Gitignore>> {
        let Some(bytes) = self.read(file, MAX_RULES)? else { return Ok(None) };
        self.rule_bytes += bytes.len();
        ensure!(
            self.rule_bytes <= MAX_ALL_RULES,
            invalid!("its .gitignore files have over 4 MiB; name fewer paths")
        );
        let mut rules = GitignoreBuilder::new("");
        for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
            // To Git, a pattern that makes no sense matches nothing. It also has no alternatives in braces.
            let _ = rules.add_line(None, &line.replace('{', "[{]").replace('}', "[}]"));
        }
        Ok(Some(rules.build().map_err(|error| invalid!("cannot use {}: {error}", file.display()))?))
    }

    fn note_tracked(&mut self, top: &Path, index: &Path) -> Result<()> {
        let Some(bytes) = self.read(index, MAX_INDEX)? else { return Ok(()) };
        let paths = index::tracked(&bytes).ok_or_else(|| invalid!("{} is damaged", index.display()))?;
        for path in paths {
            let path = top.join(OsStr::from_bytes(&path));
            // Only files that are there can matter, which also bounds this by the listing.
            if self.side.all().contains_key(&escape(&path)) {
                self.tracked.extend(path.ancestors().map(Path::to_owned));
            }
        }
        Ok(())
    }
}
