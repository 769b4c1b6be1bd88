//! Sandboxes and snapshots in the SDKs' JSON.

use std::collections::BTreeMap;

use forkling_engine::{
    CheckpointInfo, OnTimeout, RANDOM_PREFIX, SandboxInfo, Settings, State, Traffic, references,
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::options::VolumeMount;
use crate::daemon::Daemon;
use crate::gateway::tokens::Token;

/// From this version on, the SDKs use every feature that they have.
pub(super) const ENVD_VERSION: &str = "0.6.4";

/// 9999-01-01: for a sandbox that never times out, since the SDKs need some time.
const NEVER_MS: u64 = 253_370_764_800_000;

pub(super) fn time(unix_ms: u64) -> String {
    let time = Timestamp::from_millisecond(unix_ms.min(NEVER_MS).cast_signed());
    format!("{:.3}", time.expect("the year is in range"))
}

/// The SDKs know no other states. One that has lost its state passes for paused, and `connect` refuses it.
pub(super) fn state(info: &SandboxInfo) -> &'static str {
    if info.state == State::Running { "running" } else { "paused" }
}

/// What a listing has of a sandbox. It holds no token. Times are RFC 3339.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListedSandbox {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "templateID")]
    template_id: String,
    alias: String,
    #[serde(rename = "clientID")]
    client_id: &'static str,
    envd_version: &'static str,
    /// `running` or `paused`.
    state: &'static str,
    started_at: String,
    end_at: String,
    metadata: BTreeMap<String, String>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    paused_retention_seconds: Option<u64>,
    expires_at: Option<String>,
    volume_mounts: Vec<VolumeMount>,
}

/// A sandbox, with all that a client needs to use it.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct DetailedSandbox {
    #[serde(flatten)]
    listed: ListedSandbox,
    domain: String,
    /// A read-only key gets no token.
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_access_token: Option<String>,
    allow_internet_access: bool,
    /// Has `autoResume`, and `onTimeout`, which is `kill` or `pause`.
    lifecycle: Value,
    /// Has `allowPublicTraffic`, `allowOut`, `denyOut`, and `maskRequestHost` and `rules` if those are set.
    network: Value,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ListedSnapshot {
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
}

pub(super) fn listed(info: &SandboxInfo) -> ListedSandbox {
    let SandboxInfo { id, template, shape, created_at, checkpoint, settings, expires_ms, .. } = info;
    let end_at = match (settings.lifetime.deadline_ms, info.state) {
        (Some(deadline), _) => time(deadline),
        (None, State::Running) => time(NEVER_MS),
        (None, _) => checkpoint.sealed_at.clone(),
    };
    ListedSandbox {
        sandbox_id: id.to_string(),
        template_id: template.clone(),
        alias: template.clone(),
        client_id: "forkling",
        envd_version: ENVD_VERSION,
        state: state(info),
        started_at: created_at.clone(),
        end_at,
        metadata: settings.metadata.clone(),
        cpu_count: shape.cpus,
        memory_mb: shape.memory_bytes >> 20,
        disk_size_mb: shape.disk_bytes >> 20,
        paused_retention_seconds: settings.lifetime.retention_seconds,
        expires_at: expires_ms.map(time),
        volume_mounts: settings.mounts.iter().filter_map(VolumeMount::of).collect(),
    }
}

pub(super) fn detailed(daemon: &Daemon, info: &SandboxInfo) -> DetailedSandbox {
    let Settings { lifetime, traffic, .. } = &*info.settings;
    let on_timeout = if lifetime.on_timeout == OnTimeout::Remove { "kill" } else { "pause" };
    let mut network = json!({
        "allowPublicTraffic": !traffic.private, "allowOut": traffic.allow_out, "denyOut": traffic.deny_out,
    });
    if let Some(mask) = &traffic.host_mask {
        network["maskRequestHost"] = mask.as_str().into();
    }
    if !traffic.headers.is_empty() && daemon.may_write() {
        let rule = |headers: &BTreeMap<String, String>| {
            let mut shown = headers.clone();
            shown.retain(|_, value| !references(value).any(|reference| reference.starts_with(RANDOM_PREFIX)));
            json!([{ "transform": { "headers": shown } }])
        };
        network["rules"] = traffic.headers.iter().map(|(domain, headers)| (domain, rule(headers))).collect();
    }
    let token = |token: Token| daemon.may_write().then(|| token.of(daemon, info.id.as_str()));
    DetailedSandbox {
        listed: listed(info),
        domain: daemon.status.domain.clone(),
        envd_access_token: token(Token::Access),
        traffic_access_token: token(Token::Traffic),
        allow_internet_access: !traffic.deny_out.iter().any(|denied| denied == Traffic::EVERYWHERE),
        lifecycle: json!({ "autoResume": lifetime.auto_resume, "onTimeout": on_timeout }),
        network,
    }
}

const DEFAULT_TAG: &str = ":default";

/// The checkpoint's name or id in a snapshot's id.
pub(super) fn untagged(snapshot: &str) -> &str {
    snapshot.strip_suffix(DEFAULT_TAG).unwrap_or(snapshot)
}

pub(super) fn snapshot(CheckpointInfo { id, name, .. }: &CheckpointInfo) -> ListedSnapshot {
    // The command line can give a name that ends in the default tag, and `untagged` must leave that whole.
    let tagged = |name: &String| {
        let has_own_tag = name.contains(':') && !name.ends_with(DEFAULT_TAG);
        if has_own_tag { name.clone() } else { format!("{name}{DEFAULT_TAG}") }
    };
    let names = Vec::from_iter(name.as_ref().map(tagged));
    ListedSnapshot { id: tagged(name.as_ref().unwrap_or(id)), names }
}
