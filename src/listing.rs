//! `ls`, `inspect`, `stats` and `logs`.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use forkling_engine::{
    CheckpointInfo, ListOptions, Mount, SandboxInfo, Settings, SortKey, State, format_size,
};
use forkling_server::Client;

use crate::names::by_name;
use crate::output::{age, or_dash, print, print_json, printable, show, table};
use crate::session::Session;

pub const PAGE_SIZE: u64 = 4096;

#[derive(clap::Args)]
pub struct ListArguments {
    /// List checkpoints instead
    #[arg(long, conflicts_with_all = ["labels", "states", "template", "sort", "reverse", "limit"])]
    checkpoints: bool,
    /// Only those with this label; may be repeated
    #[arg(short, long = "label", value_name = "NAME[=VALUE]")]
    labels: Vec<String>,
    /// Only those that are running, paused, exited or interrupted
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = by_name::<State>)]
    states: Vec<State>,
    /// Only those from this template
    #[arg(short, long, value_name = "NAME[:TAG]")]
    template: Option<String>,
    /// created, name, state or template; or most first, memory, stored or active [default: created]
    #[arg(long, value_name = "ORDER", value_parser = by_name::<SortKey>)]
    sort: Option<SortKey>,
    /// Turn the order round
    #[arg(short, long)]
    reverse: bool,
    /// Only the first so many
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Print only their ids
    #[arg(short, long, conflicts_with_all = ["json", "checkpoints"])]
    quiet: bool,
    #[arg(long)]
    json: bool,
}

/// Where a durable state is kept.
fn place(in_bucket: bool) -> String {
    if in_bucket { "bucket" } else { "here" }.into()
}

pub fn list(session: &Session, arguments: ListArguments) -> Result<u8> {
    if arguments.checkpoints {
        return checkpoints(session, arguments.json);
    }
    let mut options = ListOptions::default();
    options.labels = arguments.labels;
    options.states = arguments.states;
    options.template = arguments.template;
    options.sort = arguments.sort.unwrap_or_default();
    options.reverse = arguments.reverse;
    options.limit = arguments.limit;
    options.usage = !arguments.quiet;
    let is_in_fleet = Cell::new(false);
    let all = session.list(|client| {
        client.list_with(&options).inspect(|_| is_in_fleet.set(client.status().is_in_fleet))
    })?;
    if arguments.quiet {
        return all.iter().try_for_each(|info| print(&info.id)).map(|()| 0);
    }
    let header = [
        "ID", "NAME", "STATE", "STORED", "TEMPLATE", "CPUS", "MEMORY", "CREATED", "RESIDENT", "OWN",
        "ACTIVE", "LABELS",
    ];
    show(all, arguments.json, header, |info| {
        let SandboxInfo {
            id,
            name,
            state,
            template,
            shape,
            created_at,
            in_bucket,
            daemon,
            usage,
            settings,
            ..
        } = info;
        let state = if daemon.is_some() && !is_in_fleet.get() { "elsewhere" } else { state.as_str() }.into();
        let cpus = shape.cpus.to_string();
        let memory = format_size(shape.memory_bytes);
        let usage = usage
            .map(|it| [format_size(it.resident_bytes), format_size(it.stored_bytes), age(&it.active_at)]);
        let [resident, own, active] = usage.unwrap_or_default();
        let labels = or_dash(labels(&settings).map(|all| format!("{all:.200}")));
        [
            id.to_string(),
            or_dash(name),
            state,
            place(in_bucket),
            template,
            cpus,
            memory,
            created_at,
            resident,
            own,
            active,
            labels,
        ]
    })
}

fn joined(parts: impl Iterator<Item = String>) -> Option<String> {
    Some(printable(&Vec::from_iter(parts).join(","))).filter(|all| !all.is_empty())
}

fn labels(settings: &Settings) -> Option<String> {
    joined(settings.metadata.iter().map(|(name, value)| format!("{name}={value}")))
}

fn checkpoints(session: &Session, json: bool) -> Result<u8> {
    let header = ["ID", "NAME", "STATE", "STORED", "SANDBOX", "SEALED"];
    show(session.list(Client::checkpoints)?, json, header, |info| {
        let state = info.state();
        let CheckpointInfo { id, name, sandbox, sealed_at, durable, in_bucket, .. } = info;
        let stored = or_dash(durable.then(|| place(in_bucket)));
        [id, or_dash(name), state.into(), stored, sandbox.to_string(), sealed_at]
    })
}

pub fn stats(session: &Session, json: bool) -> Result<u8> {
    let header = ["ID", "NAME", "STATE", "CPU", "RESIDENT", "PRIVATE", "STORED", "OWN", "BUDGET"];
    show(session.list(Client::stats)?, json, header, |stats| {
        let sizes = [stats.resident_bytes, stats.private_bytes, stats.stored_bytes, stats.own_stored_bytes];
        let [resident, private, stored, own] = sizes.map(format_size);
        let budget =
            stats.cpu_budget.map(|cpu| format!("{:.2} of {} s", cpu.spent_seconds, cpu.limit_seconds));
        let [name, budget] = [stats.name, budget].map(or_dash);
        let cpu = format!("{:.2} s", stats.cpu_seconds);
        [stats.id.to_string(), name, stats.state.as_str().into(), cpu, resident, private, stored, own, budget]
    })
}

pub fn inspect(session: &Session, sandbox: &str, json: bool) -> Result<u8> {
    let info = session.client_for(sandbox)?.inspect(sandbox)?;
    if json {
        return print_json(&info);
    }
    let worker = info.worker.as_ref();
    let idle = info.settings.idle_ms.map(Duration::from_millis);
    let pages = worker.map(|worker| (worker.fetched_pages, worker.stored_pages));
    let mount =
        |it: &Mount| format!("{}:{}:{}", it.source, it.path, if it.is_writable() { "rw" } else { "ro" });
    let fields = [
        ("id", Some(info.id.to_string())),
        ("name", info.name),
        ("state", Some(info.state.as_str().into())),
        ("daemon", info.daemon.as_deref().map(printable)),
        ("reason", info.reason.as_deref().map(printable)),
        ("template", Some(info.template)),
        ("shape", Some(info.shape.to_string())),
        ("labels", labels(&info.settings)),
        ("mounts", joined(info.settings.mounts.iter().map(mount))),
        ("parent", info.parent.map(|parent| parent.to_string())),
        ("created", Some(info.created_at)),
        ("checkpoint", Some(format!("{} of {}", info.checkpoint.id, info.checkpoint.sealed_at))),
        ("stored", Some(place(info.in_bucket))),
        ("waiting", worker.and_then(|worker| worker.waiting.as_deref()).map(printable)),
        ("idle time", idle.map(|time| humantime::format_duration(time).to_string())),
        ("paging", worker.map(|worker| if worker.lazy { "lazy" } else { "eager" }.into())),
        ("fetched", pages.map(|(fetched, stored)| format!("{fetched} of {stored} stored pages"))),
        ("private", worker.map(|worker| format_size(worker.private_pages * PAGE_SIZE))),
    ];
    let rows = fields.into_iter().filter_map(|(label, value)| Some([label.to_owned(), value?]));
    print(table(&Vec::from_iter(rows))).map(|()| 0)
}

pub fn logs(session: &Session, sandbox: &str) -> Result<u8> {
    let console = session.client_for(sandbox)?.logs(sandbox)?;
    String::from_utf8_lossy(&console).lines().try_for_each(|line| print(printable(line))).map(|()| 0)
}
