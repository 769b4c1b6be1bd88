//! `ls`, `inspect`, `stats` and `logs`.

use std::time::Duration;

use anyhow::Result;
use forkling_engine::{CheckpointInfo, SandboxInfo, format_size};

use crate::output::printable;
use crate::output::{print, print_json};
use crate::session::Session;

pub const PAGE_SIZE: u64 = 4096;

/// Lines up columns. The last is not padded.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Where a durable state is kept.
fn place(in_bucket: bool) -> String {
    if in_bucket { "bucket" } else { "here" }.into()
}

pub fn list(session: &Session, json: bool) -> Result<u8> {
    let sandboxes = if session.is_in_use() { session.client()?.list()? } else { Vec::new() };
    if json {
        return print_json(&sandboxes);
    }
    let mut rows =
        vec![["ID", "NAME", "STATE", "STORED", "TEMPLATE", "CPUS", "MEMORY", "CREATED"].map(str::to_owned)];
    rows.extend(sandboxes.into_iter().map(
        |SandboxInfo { id, name, state, template, shape, created_at, in_bucket, daemon, .. }| {
            let name = name.unwrap_or_else(|| "-".into());
            let memory = format_size(shape.memory_bytes);
            [
                id.to_string(),
                name,
                if daemon.is_some() { "elsewhere" } else { state.as_str() }.into(),
                place(in_bucket),
                template,
                shape.cpus.to_string(),
                memory,
                created_at,
            ]
        },
    ));
    print(table(&rows)).map(|()| 0)
}

pub fn checkpoints(session: &Session, json: bool) -> Result<u8> {
    let checkpoints = if session.is_in_use() { session.client()?.checkpoints()? } else { Vec::new() };
    if json {
        return print_json(&checkpoints);
    }
    let mut rows = vec![["ID", "NAME", "STATE", "STORED", "SANDBOX", "SEALED"].map(str::to_owned)];
    rows.extend(checkpoints.into_iter().map(|info| {
        let state = info.state();
        let CheckpointInfo { id, name, sandbox, sealed_at, durable, in_bucket, .. } = info;
        let stored = if durable { place(in_bucket) } else { "-".into() };
        [id, name.unwrap_or_else(|| "-".into()), state.into(), stored, sandbox.to_string(), sealed_at]
    }));
    print(table(&rows)).map(|()| 0)
}

pub fn stats(session: &Session, json: bool) -> Result<u8> {
    let all = if session.is_in_use() { session.client()?.stats()? } else { Vec::new() };
    if json {
        return print_json(&all);
    }
    let mut rows = vec![
        ["ID", "NAME", "STATE", "CPU", "RESIDENT", "PRIVATE", "STORED", "OWN", "BUDGET"].map(str::to_owned),
    ];
    rows.extend(all.into_iter().map(|stats| {
        let [resident, private, stored, own] =
            [stats.resident_bytes, stats.private_bytes, stats.stored_bytes, stats.own_stored_bytes]
                .map(format_size);
        let budget = stats
            .cpu_budget
            .map(|budget| format!("{:.2} of {} s", budget.spent_seconds, budget.limit_seconds));
        let [name, budget] = [stats.name, budget].map(|cell| cell.unwrap_or_else(|| "-".into()));
        let state = stats.state.as_str().into();
        let cpu = format!("{:.2} s", stats.cpu_seconds);
        [stats.id.to_string(), name, state, cpu, resident, private, stored, own, budget]
    }));
    print(table(&rows)).map(|()| 0)
}

pub fn inspect(session: &Session, sandbox: &str, json: bool) -> Result<u8> {
    let info = session.client_for(sandbox)?.inspect(sandbox)?;
    if json {
        return print_json(&info);
    }
    let SandboxInfo {
        id,
        name,
        state,
        reason,
        template,
        shape,
        parent,
        created_at,
        checkpoint,
        worker,
        settings,
        in_bucket,
        daemon,
        ..
    } = info;
    let worker = worker.as_ref();
    let fields = [
        ("id", Some(id.to_string())),
        ("name", name),
        ("state", Some(state.as_str().into())),
        ("daemon", daemon.as_deref().map(printable)),
        ("reason", reason.as_deref().map(printable)),
        ("template", Some(template)),
        ("shape", Some(shape.to_string())),
        ("parent", parent.map(|parent| parent.to_string())),
        ("created", Some(created_at)),
        ("checkpoint", Some(format!("{} of {}", checkpoint.id, checkpoint.sealed_at))),
        ("stored", Some(place(in_bucket))),
        ("waiting", worker.and_then(|worker| worker.waiting.as_deref()).map(printable)),
        (
            "idle time",
            settings.idle_ms.map(|ms| humantime::format_duration(Duration::from_millis(ms)).to_string()),
        ),
        ("paging", worker.map(|worker| if worker.lazy { "lazy" } else { "eager" }.into())),
        (
            "fetched",
            worker.map(|worker| format!("{} of {} stored pages", worker.fetched_pages, worker.stored_pages)),
        ),
        ("private", worker.map(|worker| format_size(worker.private_pages * PAGE_SIZE))),
    ];
    let rows: Vec<_> =
        fields.into_iter().filter_map(|(label, value)| Some([label.to_owned(), value?])).collect();
    print(table(&rows)).map(|()| 0)
}

pub fn logs(session: &Session, sandbox: &str) -> Result<u8> {
    let console = session.client_for(sandbox)?.logs(sandbox)?;
    String::from_utf8_lossy(&console).lines().try_for_each(|line| print(printable(line))).map(|()| 0)
}
