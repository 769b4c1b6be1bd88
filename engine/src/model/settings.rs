//! What a caller may attach to a sandbox and change while it lives. The catalog stores it as JSON.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkling_net::{Injection, Narrowing, Policy, Vault, references};
use forkling_protocol::network::{AUTHORITIES, PROXY_AUTHORITY};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::util::now_ms;
use crate::{Error, Mount, Result};

pub(crate) const LEAST_IDLE_TIME: Duration = Duration::from_secs(1);
const MAX_BYTES: usize = 512 << 10;

/// What a user can set on a sandbox, and its forks inherit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Its labels, which are the caller's own notes.
    pub metadata: BTreeMap<String, String>,
    /// Variables for its commands and its code. It may use the secrets whose placeholders are in them.
    pub env: BTreeMap<String, String>,
    /// When it ends by itself.
    pub lifetime: Lifetime,
    /// What it may reach, and who may reach it.
    pub traffic: Traffic,
    /// After this long without a request or work it pauses, and its next request wakes it. At least 1,000.
    pub idle_ms: Option<u64>,
    /// Volumes and folders of the host. They cannot change while it runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// How good its state is, as a search sees it. It is not inherited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    /// What led to its state, in at most 16 KiB. It is not inherited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

/// A sandbox's time-out and retention.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Lifetime {
    /// When it times out, in milliseconds since 1970. A pause lifts it, unless the daemon's stop caused it.
    pub deadline_ms: Option<u64>,
    /// The time-out that the deadline was last set from.
    pub timeout_seconds: Option<u64>,
    /// What happens at its deadline.
    pub on_timeout: OnTimeout,
    /// Whether a request through the E2B API or to one of its ports resumes it.
    pub auto_resume: bool,
    /// It is removed after this long in one pause.
    pub retention_seconds: Option<u64>,
    /// When that began to count, in milliseconds since 1970, if it was after the pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention_from_ms: Option<u64>,
    /// In a fleet, the recovery point that it went back to when its daemon was lost, until a caller has been told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub went_back: Option<String>,
    /// In a fleet, it is paused only to pass to another daemon, and resumes by itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub handed_over: bool,
}

/// The ways in which a time-out ends a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnTimeout {
    /// It is removed.
    #[default]
    Remove,
    /// It is paused.
    Pause,
    /// Pause, and keep only the disk.
    PauseFiles,
}

/// A sandbox's network rules.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Traffic {
    /// Whether requests to its ports need its traffic token.
    pub private: bool,
    /// The `Host` that those requests arrive with. `${PORT}` stands for the port.
    pub host_mask: Option<String>,
    /// Destinations that it may reach although they are denied. Neither list opens what the daemon keeps closed.
    pub allow_out: Vec<String>,
    /// The destinations that it may not reach.
    pub deny_out: Vec<String>,
    /// For each domain, the headers that the proxy sets in its requests there. Values may have secrets' placeholders.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, BTreeMap<String, String>>,
    /// Logs what it reaches and what it is denied, as events.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub log: bool,
}

impl Lifetime {
    /// Sets or removes the retention. For a paused sandbox it counts from now.
    pub fn retain_for(&mut self, seconds: Option<u64>) {
        self.retention_seconds = seconds;
        self.retention_from_ms = seconds.map(|_| now_ms());
    }

    /// Starts the time-out, or else the retention, from now. A time-out is then at least `least`.
    pub(crate) fn start_anew(&mut self, least: Duration) {
        match self.deadline_ms {
            Some(_) => self.time_out_in(Duration::from_secs(self.timeout_seconds.unwrap_or(0)).max(least)),
            None => self.retain_for(self.retention_seconds),
        }
    }

    /// Sets the deadline to `timeout` from now.
    pub fn time_out_in(&mut self, timeout: Duration) {
        let from_now = timeout.as_millis().try_into().unwrap_or(u64::MAX);
        self.deadline_ms = Some(now_ms().saturating_add(from_now));
        self.timeout_seconds = Some(timeout.as_secs());
    }
}

impl Traffic {
    /// What to put in `deny_out` to close all that `allow_out` does not name.
    pub const EVERYWHERE: &str = "0.0.0.0/0";

    /// For a guest that may reach nothing.
    pub(crate) fn closed() -> Self {
        Self { deny_out: vec![Self::EVERYWHERE.to_owned()], ..Self::default() }
    }

    pub(crate) fn narrowing(&self) -> Result<Narrowing> {
        Narrowing::parse(&self.allow_out, &self.deny_out).map_err(Error::invalid)
    }
}

impl Settings {
    pub(crate) const MAX_OUTPUT: usize = 16 << 10;

    /// What forks and checkpoints get: all but what would end them, and what describes one state.
    pub fn inherited(&self) -> Self {
        Self { lifetime: Lifetime::default(), score: None, output: None, ..self.clone() }
    }

    /// What its commands get: `env`, and where the proxy may end its TLS, what makes the usual programs trust that.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let trust = [
            ("SSL_CERT_FILE", AUTHORITIES),
            ("REQUESTS_CA_BUNDLE", AUTHORITIES),
            ("NODE_EXTRA_CA_CERTS", PROXY_AUTHORITY),
        ];
        let trust = self.uses_proxy().then_some(trust).into_iter().flatten();
        trust.map(|(name, path)| (name.to_owned(), path.to_owned())).chain(self.env.clone()).collect()
    }

    /// The mounts and the secrets that it names, in words.
    pub(crate) fn connections(&self) -> Vec<String> {
        let names = self.secrets_in_headers().chain(self.env.values().flat_map(|value| references(value)));
        let secrets = names.map(|name| format!("the secret {name:?}"));
        self.mounts.iter().map(|mount| format!("the mount {:?}", mount.source)).chain(secrets).collect()
    }

    pub(crate) fn secrets_in_headers(&self) -> impl Iterator<Item = &str> {
        self.traffic.headers.values().flat_map(BTreeMap::values).flat_map(|value| references(value))
    }

    pub(crate) fn uses_proxy(&self) -> bool {
        !self.traffic.headers.is_empty() || self.env.values().any(|value| references(value).next().is_some())
    }

    pub(crate) fn policy(&self, vault: Option<Arc<dyn Vault>>) -> Result<Policy> {
        let injection =
            Injection::new(&self.traffic.headers, self.env.values(), vault).map_err(Error::invalid)?;
        Ok(Policy { narrowing: self.traffic.narrowing()?, injection, logs_all: self.traffic.log })
    }

    pub(crate) fn idle(&self) -> Option<Duration> {
        self.idle_ms.map(Duration::from_millis)
    }

    pub(crate) fn json(&self) -> String {
        serde_json::to_string(self).expect("plain data always encodes")
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_bad = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        if let Some((name, _)) = self.env.iter().find(is_bad) {
            return Err(invalid!("{name:?} cannot be an environment variable, or has a NUL in its value"));
        }
        let is_long_enough = self.idle().is_none_or(|idle| idle >= LEAST_IDLE_TIME);
        ensure!(is_long_enough, invalid!("the idle time must be at least 1s"));
        ensure!(self.score.is_none_or(f64::is_finite), invalid!("a score must be a finite number"));
        let output_fits = self.output.as_ref().is_none_or(|output| output.len() <= Self::MAX_OUTPUT);
        ensure!(output_fits, invalid!("the output may take 16 KiB; give its end"));
        let fits = self.json().len() <= MAX_BYTES;
        ensure!(fits, invalid!("a sandbox's metadata, environment and other settings may take 512 KiB"));
        Mount::check_all(&self.mounts)?;
        self.policy(None).map(drop)
    }
}
