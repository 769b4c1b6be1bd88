//! The bodies of control requests. An option that is not supported is refused, never passed over.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::http::HeaderValue;
use forkling_engine::{Mount, OnTimeout, Settings, Shape, Traffic};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::http::{Problem, Result};

const DEFAULT_TIMEOUT: u64 = 300;

pub(super) fn timeout(seconds: Option<u64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT))
}

/// The range is the SDKs': from an hour to 100 years.
pub(super) fn retention(seconds: Option<u64>) -> Result<Option<u64>> {
    let Some(wrong) = seconds.filter(|seconds| !(3600..=3_153_600_000).contains(seconds)) else {
        return Ok(seconds);
    };
    Err(Problem::invalid(format!("pausedRetentionSeconds must be from 3600 to 3153600000, not {wrong}")))
}

/// Refuses an option unless it is absent or empty.
fn refuse(what: &str, value: &Value) -> Result<()> {
    let is_empty = value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(|map| map.is_empty());
    if is_empty { Ok(()) } else { Err(Problem::unsupported(what)) }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Create {
    #[serde(rename = "templateID")]
    pub template: String,
    pub timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    /// Every sandbox has a token, so this asks for nothing.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    mcp: Value,
    iam: Value,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct VolumeMount {
    name: String,
    path: String,
}

impl VolumeMount {
    pub fn of(mount: &Mount) -> Option<Self> {
        (!mount.is_of_host()).then(|| Self { name: mount.source.clone(), path: mount.path.clone() })
    }
}

#[derive(Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    transform: Transform,
}

#[derive(Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Network {
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    expose_localhost_ports: Option<bool>,
    dns_servers: Value,
    egress_proxy: Value,
    https_ports: Value,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
}

fn resized(mut shape: Shape, cpus: Option<u32>, memory_mb: Option<u64>) -> Shape {
    shape.cpus = cpus.unwrap_or(shape.cpus);
    shape.memory_bytes = memory_mb.map_or(shape.memory_bytes, |mib| mib.saturating_mul(1 << 20));
    shape
}

/// Whether a destination is a domain, and not an address, a range or one of Forkling's words for those.
fn is_domain(destination: &str) -> bool {
    let address = destination.split('/').next().unwrap_or_default();
    let is_word = matches!(destination.split(':').next(), Some("public" | "localhost"));
    !is_word && address.parse::<IpAddr>().is_err() && address.parse::<SocketAddr>().is_err()
}

impl Network {
    pub fn check(&self) -> Result<()> {
        refuse("the network option dnsServers", &self.dns_servers)?;
        refuse("the network option egressProxy", &self.egress_proxy)?;
        refuse("the network option httpsPorts", &self.https_ports)?;
        let mut values = self
            .rules
            .iter()
            .flatten()
            .flat_map(|(_, rules)| rules)
            .flat_map(|rule| rule.transform.headers.values());
        ensure!(
            !values.any(|value| value.contains("${e2b.identity.")),
            Problem::unsupported("workload identity (iam)")
        );
        let hiding = "hiding ports that listen on localhost; use allowPublicTraffic: false";
        ensure!(self.expose_localhost_ports != Some(false), Problem::unsupported(hiding));
        let is_host =
            self.mask_request_host.as_deref().is_none_or(|mask| HeaderValue::from_str(mask).is_ok());
        ensure!(is_host, Problem::invalid("maskRequestHost is not a host name"));
        self.check_domains()
    }

    /// Refuses rules that would restrict less than they seem to.
    fn check_domains(&self) -> Result<()> {
        let denied = self.deny_out.as_deref().unwrap_or_default();
        if let Some(domain) = denied.iter().find(|entry| is_domain(entry)) {
            let hint = "denyOut takes addresses and ranges, not domains";
            return Err(Problem::invalid(format!("invalid denied CIDR {domain}: {hint}")));
        }
        let Some(domain) = self.allow_out.iter().flatten().find(|entry| is_domain(entry)) else {
            return Ok(());
        };
        let denies_all = self.allow_internet_access == Some(false)
            || denied.iter().any(|entry| entry == Traffic::EVERYWHERE);
        let needed = format!("denyOut has ALL_TRAFFIC ({})", Traffic::EVERYWHERE);
        let useless = format!("allowing the domain {domain} restricts nothing unless {needed}");
        ensure!(denies_all, Problem::invalid(useless));
        // An empty list asks that no name be resolved, and Forkling resolves the allowed ones.
        ensure!(!self.dns_servers.is_array(), Problem::unsupported("the network option dnsServers"));
        Ok(())
    }

    /// Fills in the lists that the request leaves out. New denials do not take over the old exceptions.
    fn inherit(&mut self, traffic: &Traffic) {
        if self.deny_out.is_none() && self.allow_internet_access != Some(false) {
            self.allow_out.get_or_insert_with(|| traffic.allow_out.clone());
            self.deny_out = Some(traffic.deny_out.clone());
        }
    }

    /// The lists of destinations and the rules are replaced whole, as an update expects.
    pub fn apply(self, traffic: &mut Traffic) {
        traffic.private = self.allow_public_traffic.map_or(traffic.private, |public| !public);
        traffic.host_mask = self.mask_request_host.or(traffic.host_mask.take());
        // Of two rules for one header, the later holds.
        let merge = |rules: Vec<Rule>| {
            let mut merged = BTreeMap::<String, String>::new();
            for (name, value) in rules.into_iter().flat_map(|rule| rule.transform.headers) {
                merged.retain(|earlier, _| !earlier.eq_ignore_ascii_case(&name));
                merged.insert(name, value);
            }
            merged
        };
        traffic.headers =
            self.rules.into_iter().flatten().map(|(domain, rules)| (domain, merge(rules))).collect();
        traffic.allow_out = self.allow_out.unwrap_or_default();
        traffic.deny_out = self.deny_out.unwrap_or_default();
        if self.allow_internet_access == Some(false) {
            traffic.deny_out.push(Traffic::EVERYWHERE.to_owned());
        }
    }
}

impl Create {
    pub fn shape(&self, default: Shape) -> Shape {
        resized(default, self.cpu_count, self.memory_mb)
    }

    /// All but the deadline, which counts from when the sandbox is ready. `inherited` are a snapshot's.
    pub fn settings(&self, inherited: &Settings) -> Result<Settings> {
        let no_gateway = |problem: Problem| format!("Failed to start MCP gateway: {}", problem.message);
        refuse("E2B's MCP gateway", &self.mcp).map_err(no_gateway).map_err(Problem::invalid)?;
        refuse("workload identity (iam)", &self.iam)?;
        let mut network = self.network.clone().unwrap_or_default();
        network.allow_internet_access = network.allow_internet_access.or(self.allow_internet_access);
        network.check()?;

        let mut settings = Settings::default();
        settings.traffic = inherited.traffic.clone();
        network.inherit(&inherited.traffic);
        let has_own_rules = network.rules.is_some();
        network.apply(&mut settings.traffic);
        if !has_own_rules {
            settings.traffic.headers = inherited.traffic.headers.clone();
        }
        let mount = |VolumeMount { name, path }: &VolumeMount| Mount::new(name, path);
        settings.mounts = self
            .volume_mounts
            .as_ref()
            .map_or_else(|| inherited.mounts.clone(), |it| it.iter().map(mount).collect());
        settings.metadata = self.metadata.clone().unwrap_or_default();
        settings.env =
            inherited.env.clone().into_iter().chain(self.env_vars.clone().unwrap_or_default()).collect();
        let lifetime = &mut settings.lifetime;
        lifetime.retention_seconds = retention(self.paused_retention_seconds)?;
        lifetime.auto_resume = self.auto_resume.as_ref().is_some_and(|auto| auto.enabled);
        lifetime.on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => OnTimeout::PauseFiles,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Remove,
        };
        let cannot_resume = lifetime.auto_resume && lifetime.on_timeout == OnTimeout::PauseFiles;
        ensure!(!cannot_resume, Problem::invalid("autoResume needs a pause that keeps memory"));
        Ok(settings)
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Connect {
    pub timeout: Option<u64>,
    pub memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
}

impl Connect {
    pub fn check(&self, shape: Shape) -> Result<()> {
        let is_same = resized(shape, self.cpu_count, self.memory_mb).validated()? == shape;
        if is_same { Ok(()) } else { Err(Problem::unsupported("changing a sandbox's vCPUs or memory")) }
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Pause {
    pub memory: Option<bool>,
    pub require_healthy_guest: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Fork {
    pub timeout: Option<u64>,
    pub count: Option<usize>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Timeout {
    pub timeout: Option<u64>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Retention {
    pub paused_retention_seconds: Option<u64>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Snapshot {
    pub name: Option<String>,
    pub memory: Option<bool>,
}
