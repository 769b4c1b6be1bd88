//! A disk under construction, with the settings that later steps inherit.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkling_protocol::Defaults;
use forkling_snapshot::Checkpoint;
use forkling_sources::Config;
use forkling_sources::dockerfile::Variables;

use crate::storage::Launch;

/// What the agent gives a command where the image sets none.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub(super) struct Stage {
    pub files: Arc<Checkpoint>,
    /// Stands for the disk's contents in the cache's keys.
    pub origin: String,
    pub config: Config,
    /// Inherited from a template.
    pub launch: Launch,
    /// Whether this build has set ENTRYPOINT or CMD.
    pub sets_command: bool,
}

pub(super) fn defaults(Config { env, user, workdir, .. }: &Config) -> Defaults {
    Defaults { env: env.clone(), user: user.clone(), workdir: workdir.clone() }
}

impl Stage {
    /// What `$NAME` stands for: the environment, and else `args`.
    pub fn variables(&self, args: &Variables) -> Variables {
        let mut variables = BTreeMap::from([("PATH".to_owned(), PATH.to_owned())]);
        variables.extend(args.clone().into_iter().chain(self.config.env.clone()));
        variables
    }

    /// `path` from the root. Without a working folder, a relative one starts at `fallback`.
    pub fn locate(&self, path: &str, fallback: &str) -> String {
        let folder = self.config.workdir.as_deref().unwrap_or(fallback);
        if path.starts_with('/') {
            path.to_owned()
        } else {
            format!("{}/{path}", folder.trim_end_matches('/'))
        }
    }
}
