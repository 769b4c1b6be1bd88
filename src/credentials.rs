//! The variables that point the command line at another daemon, key or project.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use forkling_engine::Project;
use forkling_server::Client;

#[derive(Default)]
pub struct Credentials {
    /// Without one, the daemon is the home's.
    pub url: Option<String>,
    /// Without one, the key is the home's.
    pub key: Option<String>,
    pub project: Option<Project>,
    authority: Option<PathBuf>,
}

/// An empty one counts as not set.
fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

impl Credentials {
    pub fn from_env() -> Result<Self> {
        Ok(Self {
            url: variable("FORKLING_URL"),
            key: variable("FORKLING_KEY"),
            project: variable("FORKLING_PROJECT")
                .map(|name| name.parse())
                .transpose()
                .context("FORKLING_PROJECT")?,
            authority: variable("FORKLING_CA_FILE").map(PathBuf::from),
        })
    }

    /// The home's own key is never sent to an address from outside it.
    pub fn remote_client(&self) -> Result<Option<Client>> {
        let Some(url) = &self.url else { return Ok(None) };
        let key =
            self.key.as_ref().context("FORKLING_URL is set, so set FORKLING_KEY to a key of that daemon")?;
        Ok(Some(Client::remote(url, key, self.authority.as_deref())?))
    }

    pub fn apply(&self, client: Client) -> Client {
        let client = self.key.iter().fold(client, |client, key| client.with_key(key));
        self.project.iter().fold(client, |client, project| client.in_project(project))
    }
}
