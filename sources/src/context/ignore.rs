//! `.dockerignore`: patterns from the context's root, of which the last that matches decides.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use forkling_archive::layer::wildcard::Pattern;

use crate::error::{Context, Result};

#[derive(Default)]
pub struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// The pattern up to its first wildcard.
    prefix: String,
    /// Whether it starts with `!`.
    keeps: bool,
}

impl Ignore {
    pub fn read(folder: &Path, dockerfile: Option<&Path>) -> Result<Self> {
        let own = dockerfile.map(|path| PathBuf::from(path).with_added_extension("dockerignore"));
        for path in own.into_iter().chain([folder.join(".dockerignore")]) {
            match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                bytes => {
                    return Self::parse(&bytes.context(format!("cannot read {}", path.display()))?, &path);
                }
            }
        }
        Ok(Self::default())
    }

    fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        // Guessing wrong would put the very files into the template that were to be kept out.
        ensure!(!bytes.contains(&0), "{} is not UTF-8 text; save it as that", path.display());
        let text = String::from_utf8_lossy(bytes);
        let mut rules = Vec::new();
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (line, number) in lines.zip(1..) {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let exception = line.trim().strip_prefix('!');
            let mut parts = Vec::new();
            for part in exception.unwrap_or(line).trim().split('/') {
                match part {
                    "" | "." => {}
                    ".." if parts.last().is_some_and(|last| *last != "..") => _ = parts.pop(),
                    _ => parts.push(part),
                }
            }
            let clean = parts.join("/");
            let Some(pattern) = Pattern::new(&clean) else {
                bail!("{}, line {number}: {line:?} is not a pattern", path.display());
            };
            let prefix = clean.split(['*', '?', '[', '\\']).next().unwrap_or_default().to_owned();
            rules.push(Rule { pattern, prefix, keeps: exception.is_some() });
        }
        Ok(Self(rules))
    }

    /// A pattern that matches a folder matches all that is in it.
    pub fn excludes(&self, path: &Path) -> bool {
        let paths: Vec<_> =
            path.ancestors().map(Path::to_string_lossy).filter(|path| !path.is_empty()).collect();
        let matches = |rule: &&Rule| {
            paths.iter().any(|path| path.starts_with(&rule.prefix) && rule.pattern.matches(path))
        };
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.keeps)
    }

    /// Whether an excluded folder is worth reading.
    pub fn may_keep_inside(&self, folder: &Path) -> bool {
        let folder = format!("{}/", folder.display());
        let overlaps = |prefix: &str| prefix.starts_with(&folder) || folder.starts_with(prefix);
        self.0.iter().any(|rule| rule.keeps && overlaps(&rule.prefix))
    }
}
