//! Sandboxes and snapshots in the SDKs' JSON.

use forkling_engine::{CheckpointInfo, OnTimeout, SandboxInfo, Settings, State};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::daemon::Daemon;
use crate::gateway::tokens::Token;

/// From this version on, the SDKs use every feature that they have.
pub(super) const ENVD_VERSION: &str = "0.6.4";

/// 9999-01-01: for a sandbox that never times out, since the SDKs need some time.
const NEVER_MS: u64 = 253_370_764_800_000;

pub(super) fn time(unix_ms: u64) -> String {
    format!(
        "{:.3}",
        Timestamp::from_millisecond(unix_ms.min(NEVER_MS).cast_signed()).expect("the year is in range")
    )
}

/// The SDKs know no other states. One that has lost its state passes for paused, and `connect` refuses it.
pub(super) fn state(info: &SandboxInfo) -> &'static str {
    if info.state == State::Running { "running" } else { "paused" }
}

/// What a listing has. It holds no token.
pub(super) fn listed(info: &SandboxInfo) -> Value {
    let SandboxInfo { id, template, shape, created_at, checkpoint, settings, expires_ms, .. } = info;
    let end_at = match (settings.lifetime.deadline_ms, info.state) {
        (Some(deadline), _) => time(deadline),
        (None, State::Running) => time(NEVER_MS),
        (None, _) => checkpoint.sealed_at.clone(),
    };
    json!({
        "sandboxID": id, "templateID": template, "alias": template, "clientID": "forkling", "envdVersion": ENVD_VERSION,
        "state": state(info), "startedAt": created_at, "endAt": end_at, "metadata": settings.metadata,
        "cpuCount": shape.cpus, "memoryMB": shape.memory_bytes >> 20, "diskSizeMB": shape.disk_bytes >> 20,
        "pausedRetentionSeconds": settings.lifetime.retention_seconds, "expiresAt": expires_ms.map(time),
    })
}

/// The same with all that a client needs to use the sandbox.
pub(super) fn detailed(daemon: &Daemon, info: &SandboxInfo) -> Value {
    let Settings { lifetime, traffic, .. } = &*info.settings;
    let mut value = listed(info);
    value["domain"] = daemon.domain.as_str().into();
    value["envdAccessToken"] = Token::Access.of(daemon, info.id.as_str()).into();
    value["trafficAccessToken"] = Token::Traffic.of(daemon, info.id.as_str()).into();
    value["allowInternetAccess"] =
        (!traffic.deny_out.iter().any(|denied| denied == forkling_engine::Traffic::EVERYWHERE)).into();
    let on_timeout = if lifetime.on_timeout == OnTimeout::Remove { "kill" } else { "pause" };
    value["lifecycle"] = json!({ "autoResume": lifetime.auto_resume, "onTimeout": on_timeout });
    value["network"] = json!({ "allowPublicTraffic": !traffic.private, "allowOut": traffic.allow_out, "denyOut": traffic.deny_out });
    if let Some(mask) = &traffic.host_mask {
        value["network"]["maskRequestHost"] = mask.as_str().into();
    }
    value
}

const DEFAULT_TAG: &str = ":default";

/// The checkpoint's name or id in a snapshot's id.
pub(super) fn untagged(snapshot: &str) -> &str {
    snapshot.strip_suffix(DEFAULT_TAG).unwrap_or(snapshot)
}

pub(super) fn snapshot(CheckpointInfo { id, name, .. }: &CheckpointInfo) -> Value {
    // The command line can give a name that ends in the default tag, and `untagged` must leave that whole.
    let tagged = |name: &String| {
        let has_own_tag = name.contains(':') && !name.ends_with(DEFAULT_TAG);
        if has_own_tag { name.clone() } else { format!("{name}{DEFAULT_TAG}") }
    };
    json!({ "snapshotID": tagged(name.as_ref().unwrap_or(id)), "names": Vec::from_iter(name.as_ref().map(tagged)) })
}
