//! Projects, their keys, their quotas and what they use.

use std::sync::{Arc, LazyLock};

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::check_name;
use crate::{Error, Result};

const DEFAULT: &str = "default";
/// No name has it, and a bucket's keys take it as it is.
const SEPARATOR: char = '=';

/// Owns sandboxes, checkpoints, templates, volumes, secrets and keys, and sees no other's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display)]
#[serde(try_from = "String")]
#[schema(value_type = String)]
pub struct Project(Arc<str>);

impl Default for Project {
    /// It always exists.
    fn default() -> Self {
        static NAME: LazyLock<Arc<str>> = LazyLock::new(|| DEFAULT.into());
        Self(NAME.clone())
    }
}

impl TryFrom<String> for Project {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl std::str::FromStr for Project {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        check_name(name).map(|()| Self(name.into()))
    }
}

impl Project {
    /// Its name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is the one named `default`.
    pub fn is_default(&self) -> bool {
        self.as_str() == DEFAULT
    }

    /// One of its names, as it is stored among those of all projects. The default project's stay as they are.
    pub fn qualify(&self, name: &str) -> String {
        if self.is_default() && !name.contains(SEPARATOR) {
            name.to_owned()
        } else {
            format!("{self}{SEPARATOR}{name}")
        }
    }

    /// The reverse.
    pub fn split(qualified: &str) -> (Self, &str) {
        qualified
            .split_once(SEPARATOR)
            .map_or_else(|| (Self::default(), qualified), |(own, name)| (Self(own.into()), name))
    }
}

/// What a key may do. Each role includes those before it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Lists and inspects, and reads volumes.
    #[display("read-only")]
    ReadOnly,
    /// Also makes, uses and removes all but keys and webhooks.
    #[default]
    #[display("user")]
    User,
    /// Also manages its project's keys and webhooks. In the default project, also the daemon and all other projects.
    #[display("administrator")]
    Administrator,
}

/// Describes a key. The key itself is stored only as a hash.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct KeyInfo {
    /// Its id.
    pub id: String,
    /// Unique in its project. Events name their actor by it.
    pub name: String,
    /// Whose it is.
    pub project: Project,
    /// What it may do.
    pub role: Role,
    /// RFC 3339, in UTC.
    pub created_at: String,
}

impl KeyInfo {
    /// The id and the name of the key in the home's `key` file.
    pub const HOME: &str = "home";

    /// Describes that key.
    pub fn of_home() -> Self {
        let [id, name] = [Self::HOME; 2].map(str::to_owned);
        Self { id, name, project: Project::default(), role: Role::Administrator, created_at: String::new() }
    }

    /// Whether it manages the daemon and all projects.
    pub fn is_operator(&self) -> bool {
        self.role == Role::Administrator && self.project.is_default()
    }
}

/// The key to make.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct KeyOptions {
    /// Says whose it is, or what for.
    pub name: String,
    /// By default `user`.
    pub role: Role,
}

/// A key that was made just now.
#[derive(Clone, Serialize, Deserialize, ToSchema, derive_more::Debug)]
#[non_exhaustive]
pub struct NewKey {
    /// Describes it.
    #[serde(flatten)]
    pub info: KeyInfo,
    /// It is not shown again.
    #[debug(skip)]
    pub key: String,
}

/// A project's limits. What is left out has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Quota {
    /// Sandboxes and builds that run at once.
    pub running: Option<u64>,
    /// Their vCPUs.
    pub vcpus: Option<u64>,
    /// The sizes of their memory.
    pub memory_bytes: Option<u64>,
    /// What its sandboxes, checkpoints and templates take in the store, and the sizes of its volumes.
    pub stored_bytes: Option<u64>,
    /// Requests with its keys. A second's worth may come at once.
    pub requests_per_second: Option<u64>,
}

/// Describes a project.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ProjectInfo {
    /// Its name.
    pub name: Project,
    /// Its limits.
    pub quota: Quota,
}

/// What a usage report covers.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ReportOptions {
    /// Gives a row for each value of this label.
    pub label: Option<String>,
    /// The first day, as 2026-01-31 in UTC. By default all that is kept, which is 400 days.
    pub since: Option<String>,
    /// The last day.
    pub until: Option<String>,
}

/// What a project has used, or those of its sandboxes with one value of a label. Removed sandboxes count too.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ReportRow {
    /// Whose it is.
    pub project: Project,
    /// The label's value. The row without one has all that lacks the label.
    pub label: Option<String>,
    /// The host's processor time.
    pub cpu_seconds: f64,
    /// Each sandbox's size of memory, times how long it ran.
    pub memory_gib_seconds: f64,
    /// The sandboxes that run now.
    pub running: u64,
    /// Their vCPUs.
    pub vcpus: u64,
    /// The sizes of their memory.
    pub memory_bytes: u64,
    /// What is in the store now, without the templates that come with Forkling.
    pub stored_bytes: u64,
    /// What its volumes hold now.
    pub volume_bytes: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_of_one_project_is_stored_as_one_of_another() {
        let [default, acme] = [Project::default(), "acme".parse().unwrap()];
        assert_eq!(default.qualify("work"), "work");
        for (project, name) in [(&default, "work"), (&acme, "work"), (&default, "acme=work"), (&acme, "a=b")]
        {
            assert_eq!(Project::split(&project.qualify(name)), (project.clone(), name));
        }
    }
}
