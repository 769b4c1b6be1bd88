//! `project create`, `set`, `ls` and `rm`, and `usage`.

use anyhow::Result;
use clap::{Args, Subcommand};
use forkling_engine::{
    ErrorKind, Project, ProjectInfo, Quota, ReportOptions, ReportRow, format_size, parse_size,
};
use forkling_server::Client;

use crate::output::{or_dash, print, printable, show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum ProjectCommand {
    /// Make a project
    Create {
        name: Project,
        #[command(flatten)]
        quota: QuotaFlags,
    },
    /// Change a project's quotas; what already runs or is stored stays
    #[command(mut_group("QuotaFlags", |group| group.required(true)))]
    Set {
        name: Project,
        #[command(flatten)]
        quota: QuotaFlags,
    },
    /// List projects and their quotas
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Remove an empty project, with its keys, secrets, webhooks and events
    Rm { name: Project },
}

/// A quota's new value, or none.
#[derive(Clone, Copy)]
struct Limit(Option<u64>);

#[derive(Args)]
pub struct QuotaFlags {
    /// Sandboxes and builds that may run at once
    #[arg(long, value_name = "N|off", value_parser = count)]
    running: Option<Limit>,
    /// Their vCPUs
    #[arg(long, value_name = "N|off", value_parser = count)]
    cpus: Option<Limit>,
    /// Their memory
    #[arg(long, value_name = "SIZE|off", value_parser = size)]
    memory: Option<Limit>,
    /// What it may store, with the full sizes of its volumes
    #[arg(long, value_name = "SIZE|off", value_parser = size)]
    stored: Option<Limit>,
    /// Requests a second
    #[arg(long, value_name = "N|off", value_parser = count)]
    rate: Option<Limit>,
}

fn count(text: &str) -> Result<Limit> {
    Ok(Limit((!text.eq_ignore_ascii_case("off")).then(|| text.parse()).transpose()?))
}

fn size(text: &str) -> Result<Limit> {
    Ok(Limit((!text.eq_ignore_ascii_case("off")).then(|| parse_size(text)).transpose()?))
}

impl QuotaFlags {
    fn applied_to(self, mut quota: Quota) -> Quota {
        for (flag, limit) in [
            (self.running, &mut quota.running),
            (self.cpus, &mut quota.vcpus),
            (self.memory, &mut quota.memory_bytes),
            (self.stored, &mut quota.stored_bytes),
            (self.rate, &mut quota.requests_per_second),
        ] {
            *limit = flag.map_or(*limit, |Limit(new)| new);
        }
        quota
    }
}

/// All for the operator, and else the key's own.
fn visible(client: &Client) -> Result<Vec<ProjectInfo>> {
    match client.projects() {
        Err(error) if error.kind() == ErrorKind::Forbidden => Ok(vec![client.project_info()?]),
        all => Ok(all?),
    }
}

pub fn project(session: &Session, command: ProjectCommand) -> Result<u8> {
    let client = session.client()?;
    match command {
        ProjectCommand::Create { name, quota } => {
            print(client.create_project(&name, quota.applied_to(Quota::default()))?.name)?
        }
        ProjectCommand::Set { name, quota } => {
            let old = client.in_project(&name).project_info()?.quota;
            client.set_quota(&name, quota.applied_to(old))?;
        }
        ProjectCommand::Rm { name } => client.remove_project(&name)?,
        ProjectCommand::Ls { json } => {
            let header = ["NAME", "RUNNING", "CPUS", "MEMORY", "STORED", "RATE"];
            show(visible(&client)?, json, header, |ProjectInfo { name, quota, .. }| {
                let [running, cpus, rate] = [quota.running, quota.vcpus, quota.requests_per_second]
                    .map(|limit| or_dash(limit.map(|it| it.to_string())));
                let [memory, stored] =
                    [quota.memory_bytes, quota.stored_bytes].map(|limit| or_dash(limit.map(format_size)));
                [name.to_string(), running, cpus, memory, stored, rate]
            })?;
        }
    }
    Ok(0)
}

#[derive(Args)]
pub struct UsageArguments {
    /// Give a row for each value of this label
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    /// The first day, in UTC
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<String>,
    /// The last day
    #[arg(long, value_name = "YYYY-MM-DD")]
    until: Option<String>,
    /// [default: all that your key may see]
    #[arg(long, env = "FORKLING_PROJECT")]
    project: Option<Project>,
    #[arg(long)]
    json: bool,
}

pub fn usage(
    session: &Session,
    UsageArguments { label, since, until, project, json }: UsageArguments,
) -> Result<u8> {
    let client = session.client()?;
    let mut options = ReportOptions::default();
    options.label = label;
    options.since = since;
    options.until = until;
    let projects = match project {
        Some(project) => vec![project],
        None => visible(&client)?.into_iter().map(|info| info.name).collect(),
    };
    let mut rows = Vec::new();
    for project in projects {
        rows.extend(client.in_project(&project).report(&options)?);
    }
    let header = ["PROJECT", "LABEL", "CPU", "MEMORY USED", "RUNNING", "CPUS", "MEMORY", "STORED", "VOLUMES"];
    show(rows, json, header, |row: ReportRow| {
        let [memory, stored, volumes] =
            [row.memory_bytes, row.stored_bytes, row.volume_bytes].map(format_size);
        let [cpu, used] =
            [format!("{:.2} s", row.cpu_seconds), format!("{:.1} GiB s", row.memory_gib_seconds)];
        let label = or_dash(row.label.as_deref().map(printable));
        [
            row.project.to_string(),
            label,
            cpu,
            used,
            row.running.to_string(),
            row.vcpus.to_string(),
            memory,
            stored,
            volumes,
        ]
    })
}
