//! Daemons that are one service.

mod drain;
mod joining;
mod leases;
mod loss;
mod placement;
mod routing;
mod team;

use serde_json::Value;

use crate::common::fleet::{KEY, Member};
use crate::team::{json_of, request};

/// The status and the JSON of the operator's request. `target` is the method and the path.
fn ask(member: &Member, target: &str, body: &str) -> (u16, Value) {
    let (status, answer) = request(&member.status().url, Some(KEY), target, body);
    (status, if status == 204 { Value::Null } else { json_of(&answer) })
}

/// The sum of a metric's values whose names and labels start so.
fn metric(member: &Member, start: &str) -> u64 {
    let (_, text) = request(&member.status().url, Some(KEY), "GET /metrics", "");
    let lines = Vec::from_iter(text.lines().filter(|line| line.starts_with(&format!("forkling_{start}"))));
    assert!(!lines.is_empty(), "{start} in {text}");
    lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
