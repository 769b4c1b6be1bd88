//! The operator's settings for a home's daemon, from its `config.toml`. Flags and variables come first.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use forkling_engine::{Egress, Home, HostFolder, StoreAddress, parse_size};
use serde::Deserialize;

/// Stands for an empty list of destinations.
const NONE: &str = "none";
pub const STORE_VARIABLE: &str = "FORKLING_STORE";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigFile {
    egress: Option<List>,
    webhooks: Option<List>,
    pub folders: Vec<HostFolder>,
    store: Option<String>,
    #[serde(alias = "cache-size")]
    cache_size: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of strings, such as [\"pypi.org\", \"10.1.0.0/16\"]")]
enum List {
    Joined(String),
    Apart(Vec<String>),
}

pub fn path(home: &Home) -> PathBuf {
    home.path().join("config.toml")
}

/// The entries of a list as people type it, perhaps with spaces or a last comma.
pub fn destinations(list: &[String]) -> Vec<String> {
    let entries = list.iter().flat_map(|entry| entry.split(',')).map(str::trim);
    let entries = entries.filter(|entry| !entry.is_empty() && !entry.eq_ignore_ascii_case(NONE));
    entries.map(str::to_owned).collect()
}

impl List {
    /// The file's list, unless there are flags.
    fn unless(list: Option<&Self>, flags: &[String]) -> Result<Egress> {
        let list = match list {
            Some(Self::Joined(list)) if flags.is_empty() => std::slice::from_ref(list),
            Some(Self::Apart(list)) if flags.is_empty() => list,
            _ => flags,
        };
        Ok(Egress::parse(destinations(list))?)
    }
}

impl ConfigFile {
    pub fn read(home: &Home) -> Result<Self> {
        let read = || -> Result<Self> {
            let file: Self = match fs::read_to_string(path(home)) {
                Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
                text => toml::from_str(&text?)?,
            };
            file.egress(&[])
                .and(file.webhook_targets(&[]))
                .and(file.store(None))
                .and(file.cache_size())
                .map(|_| file)
        };
        read().with_context(|| format!("cannot read {}", path(home).display()))
    }

    pub fn egress(&self, flags: &[String]) -> Result<Egress> {
        List::unless(self.egress.as_ref(), flags)
    }

    pub fn webhook_targets(&self, flags: &[String]) -> Result<Egress> {
        List::unless(self.webhooks.as_ref(), flags)
    }

    /// An empty one counts as none given.
    pub fn store(&self, flag: Option<&str>) -> Result<Option<StoreAddress>> {
        let given = [flag, self.store.as_deref()].into_iter().flatten().find(|text| !text.trim().is_empty());
        Ok(given.map(str::parse).transpose()?)
    }

    pub fn cache_size(&self) -> Result<Option<u64>> {
        Ok(self.cache_size.as_deref().map(parse_size).transpose()?)
    }
}

/// What to tell someone who expects a network.
pub fn egress_is_closed(home: &Home) -> String {
    format!(
        "egress is closed, so sandboxes reach nothing outside; to open it, put `egress = [\"public\"]` or a list of \
         domains in {} and run `forkling stop`, or use `forkling serve --egress`",
        path(home).display()
    )
}
