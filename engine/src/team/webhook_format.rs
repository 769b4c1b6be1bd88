//! Events as E2B posts them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::model::Cause;
use crate::util::uuid;
use crate::{EventInfo, Project};

/// The end of each of E2B's types, its label, and the kinds that it stands for. The SDKs take a sandbox that has
/// exited or was interrupted for paused.
const TYPES: [(&str, &str, &[&str]); 6] = [
    ("created", "create", &["sandbox.created", "sandbox.forked", "sandbox.imported"]),
    ("updated", "update", &["sandbox.updated"]),
    ("paused", "pause", &["sandbox.paused", "sandbox.exited", "sandbox.interrupted"]),
    ("resumed", "resume", &["sandbox.resumed", "sandbox.rolled_back"]),
    ("checkpointed", "checkpoint", &["checkpoint.created"]),
    ("killed", "kill", &["sandbox.removed"]),
];

fn full(end: &str) -> String {
    format!("sandbox.lifecycle.{end}")
}

pub(super) fn all_types() -> Vec<String> {
    TYPES.iter().map(|(end, ..)| full(end)).collect()
}

/// Receivers expect a UUID.
pub(super) fn team_id(project: &Project) -> String {
    uuid(*blake3::hash(project.as_str().as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

/// The body for an event, if it has one of the `wanted` types.
pub(super) fn body(event: &EventInfo, wanted: &[String]) -> Option<Vec<u8>> {
    let EventInfo { id, time, project, kind, subject, actor, reason, source, template, metadata, .. } = event;
    let (end, label, _) =
        TYPES.into_iter().find(|(end, _, kinds)| kinds.contains(&&**kind) && wanted.contains(&full(end)))?;
    let mut data = json!({
        "sandbox_metadata": metadata,
        "forkling": { "kind": kind, "subject": subject, "source": source, "actor": actor, "reason": reason },
    });
    if end == "killed" {
        let has_timed_out = reason.as_deref() == Some(Cause::TIME_OUT);
        data["kill_reason"] = if has_timed_out { "timeout" } else { "request" }.into();
    }
    let body = json!({
        "id": id, "version": "v2", "type": full(end), "timestamp": time,
        "event_category": "lifecycle", "event_label": label, "event_data": data,
        "sandbox_id": source.as_ref().filter(|_| end == "checkpointed").unwrap_or(subject),
        "sandbox_execution_id": "", "sandbox_template_id": template, "sandbox_build_id": "",
        "sandbox_team_id": team_id(project),
    });
    Some(body.to_string().into())
}

pub(super) fn signature(secret: &str, body: &[u8]) -> String {
    STANDARD_NO_PAD.encode(Sha256::new().chain_update(secret).chain_update(body).finalize())
}
