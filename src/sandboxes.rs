//! The commands that make, change and remove sandboxes.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use forkling_engine::{
    Annotations, CheckpointOptions, CreateOptions, Error, ErrorKind, ForkOptions, GrowOptions, Mount,
    ResumeOptions, SandboxInfo, State, Traffic,
};
use forkling_server::{Client, Limits};

use crate::arguments::{CheckpointArguments, SandboxOptions, SetArguments};
use crate::guest::{self, ExecOptions, remote};
use crate::output::{print, printable, report_all};
use crate::session::Session;
use crate::variables::Variables;
use crate::{config, prerequisites, templates};

/// What the flags leave out of the shape is the template's.
pub fn options_of(session: &Session, flags: SandboxOptions, name: Option<String>) -> Result<CreateOptions> {
    let SandboxOptions {
        template,
        cpus,
        memory,
        disk,
        kernel,
        allow,
        log_network,
        mounts,
        secrets,
        labels,
        idle,
        cpu_budget,
    } = flags;
    let mut options = CreateOptions::default();
    options.template = template;
    options.name = name;
    options.kernel = kernel;
    options.settings.idle_ms = idle;
    options.cpu_budget_ms = cpu_budget;
    options.settings.mounts = mounts;
    options.settings.metadata = labels.into_iter().collect();
    for flag in &secrets {
        let (variable, name) = flag.split_once('=').unwrap_or((flag, flag));
        let secret = session.client()?.secret(name)?;
        let advice = format!("give it some with `forkling secret set {name} --host`");
        ensure!(!secret.hosts.is_empty(), "the secret {name} is bound to no host; {advice}");
        options.settings.env.insert(variable.to_owned(), secret.placeholder);
    }
    let traffic = &mut options.settings.traffic;
    traffic.log = log_network;
    traffic.allow_out = config::destinations(&allow);
    if !allow.is_empty() {
        traffic.deny_out.push(Traffic::EVERYWHERE.to_owned());
    }
    options = options.validated()?;
    options.shape = templates::shape_of(session, &options.template)?;
    let shape = &mut options.shape;
    shape.cpus = cpus.unwrap_or(shape.cpus);
    shape.memory_bytes = memory.unwrap_or(shape.memory_bytes);
    shape.disk_bytes = disk.unwrap_or(shape.disk_bytes);
    Ok(options)
}

/// Checks the options, builds and starts what is missing, and creates the sandbox.
pub fn start(session: &Session, options: CreateOptions) -> Result<(Client, SandboxInfo)> {
    let mut options = options.validated()?;
    // A home that has been used may have the template, and then needs nothing from the cache.
    if !session.is_in_use() {
        prerequisites::ensure(&session.cache, &options)?;
    }
    let client = session.client()?;
    if !options.settings.traffic.allow_out.is_empty()
        && client.status().egress.is_empty()
        && !session.is_remote()
    {
        eprintln!("forkling: {}", config::egress_is_closed(&session.home));
    }
    let _kernel = options.kernel.as_mut().map(|path| hand_over(session, &client, path)).transpose()?;
    let create = || {
        let _spinner = prerequisites::starting(&client, &options.template);
        client.create(&options)
    };
    let sandbox = match create() {
        Err(error) if error.kind() == ErrorKind::NeedsSetup => {
            match session.is_remote() {
                true => prerequisites::boot(&client, &options)?,
                false => prerequisites::ensure(&session.cache, &options)?,
            }
            create()?
        }
        other => other?,
    };
    Ok((client, sandbox))
}

/// Copies a file to where the daemon can see it, for as long as the result lives, and points `path` there.
fn hand_over(
    session: &Session,
    client: &Client,
    path: &mut std::path::PathBuf,
) -> Result<Option<tempfile::TempPath>> {
    if !session.shares_files() {
        *path = client
            .upload(fs::File::open(&*path).with_context(|| format!("cannot read {}", path.display()))?)?;
        return Ok(None);
    }
    let folder = session.home.incoming();
    let copy = fs::create_dir_all(&folder).and_then(|()| tempfile::NamedTempFile::new_in(&folder));
    let copy = copy.and_then(|copy| fs::copy(&*path, copy.path()).map(|_| copy.into_temp_path()));
    let copy = copy.with_context(|| format!("cannot copy {} to {}", path.display(), folder.display()))?;
    *path = copy.to_path_buf();
    Ok(Some(copy))
}

pub fn create(
    session: &Session,
    flags: SandboxOptions,
    variables: &Variables,
    name: Option<String>,
) -> Result<u8> {
    let env = variables.read()?;
    let mut options = options_of(session, flags, name)?;
    options.settings.env = env.into_iter().chain(options.settings.env).collect();
    print(start(session, options)?.1.id).map(|()| 0)
}

/// Has the sandbox removed when this process ends. In a fleet, the lease's daemon may stop while the command runs on.
fn keep_leased(client: Client, id: String) -> Result<()> {
    let mut lease = Ok(client.lease(&id)?);
    let keep = move || {
        while !lease.as_ref().is_err_and(|error: &Error| error.kind() == ErrorKind::NotFound) {
            let _ = lease.map(|mut stream| io::copy(&mut stream, &mut io::sink()));
            thread::sleep(Duration::from_secs(1));
            lease = client.lease(&id);
        }
    };
    Ok(thread::Builder::new().spawn(keep).map(drop)?)
}

pub fn run(session: &Session, options: SandboxOptions, exec: &ExecOptions, command: &[String]) -> Result<u8> {
    ensure!(!exec.detach, "`run` removes its sandbox when it returns; use `create` and `exec -d` to detach");
    let (client, SandboxInfo { id, .. }) = start(session, options_of(session, options, None)?)?;
    keep_leased(client.clone(), id.to_string())?;
    let code = session.with_agent(id.as_str(), |connect| guest::exec(connect, exec, command));
    let removed = client.remove(id.as_str());
    let code = code?;
    Ok(removed.map(|()| code)?)
}

/// Goes on after a failure, as `rm` does.
fn for_each(session: &Session, names: &[String], act: impl Fn(&Client, &str) -> Result<()>) -> Result<u8> {
    let client = session.client_for(&names[0])?;
    Ok(report_all(names.iter().filter_map(|name| act(&client, name).err())))
}

pub fn pause(session: &Session, sandboxes: &[String]) -> Result<u8> {
    for_each(session, sandboxes, |client, sandbox| Ok(client.pause(sandbox).map(drop)?))
}

pub fn resume(session: &Session, sandboxes: &[String], reboot: bool) -> Result<u8> {
    let mut options = ResumeOptions::default();
    options.reboot = reboot;
    for_each(session, sandboxes, |client, sandbox| {
        let before = client.inspect(sandbox)?;
        let after = client.resume_with(sandbox, options)?;
        if matches!(before.state, State::Interrupted | State::Exited) {
            let outcome = match after.checkpoint.id == before.checkpoint.id {
                true => format!("went back to its state of {}", after.checkpoint.sealed_at),
                false => "booted its newest disk".to_owned(),
            };
            eprintln!("forkling: sandbox {sandbox} was {}, and {outcome}", before.state.as_str());
        }
        if let Some(kept) = after.other_side {
            let command = format!("`forkling rollback {sandbox} {}`", kept.name.unwrap_or(kept.id));
            let (what, effect) = match reboot {
                true => (format!("its memory of {} is kept", kept.sealed_at), "returns to it"),
                false => ("its disk had newer writes, which are kept".to_owned(), "boots them"),
            };
            eprintln!("forkling: {what}; {command} {effect}");
        }
        Ok(())
    })
}

pub fn remove(session: &Session, sandboxes: &[String], tree: bool, keep: Option<String>) -> Result<u8> {
    for_each(session, sandboxes, |client, sandbox| match tree {
        true => client.remove_tree(sandbox, keep.as_deref())?.iter().try_for_each(print),
        false => Ok(client.remove(sandbox)?),
    })
}

pub fn rollback(session: &Session, sandbox: &str, checkpoint: &str) -> Result<u8> {
    let info = session.client_for(sandbox)?.rollback(sandbox, checkpoint)?;
    for Mount { source, path, .. } in &info.settings.mounts {
        eprintln!("forkling: {} is left as it is, since it mounts {}", printable(path), printable(source));
    }
    Ok(0)
}

pub fn set(
    session: &Session,
    SetArguments { sandbox, memory, disk, idle, cpu_budget, annotations }: SetArguments,
) -> Result<u8> {
    let client = session.client_for(&sandbox)?;
    if memory.or(disk).is_some() {
        let mut options = GrowOptions::default();
        options.memory_bytes = memory;
        options.disk_bytes = disk;
        client.grow(&sandbox, options)?;
    }
    if idle.or(cpu_budget).is_some() {
        let mut limits = Limits::default();
        limits.idle_ms = idle;
        limits.cpu_budget_ms = cpu_budget;
        client.set_limits(&sandbox, limits)?;
    }
    let annotations = Annotations::from(annotations);
    if annotations != Annotations::default() {
        client.annotate(&sandbox, &annotations)?;
    }
    Ok(0)
}

pub fn fork(
    session: &Session,
    sandbox: &str,
    count: usize,
    reboot: bool,
    labels: Vec<(String, String)>,
) -> Result<u8> {
    let mut options = ForkOptions::default();
    options.labels = labels.into_iter().map(|(name, value)| (name, Some(value))).collect();
    options.count = count;
    options.reboot = reboot;
    let children = session.client_for(sandbox)?.fork_with(sandbox, &options)?;
    children.iter().try_for_each(|child| print(&child.id)).map(|()| 0)
}

pub fn checkpoint(session: &Session, arguments: CheckpointArguments) -> Result<u8> {
    let mut options = CheckpointOptions::default();
    options.name = arguments.name;
    options.wait = arguments.wait;
    options.annotations = arguments.annotations.into();
    options.expire_after_ms = arguments.expire;
    print(session.client_for(&arguments.sandbox)?.checkpoint(&arguments.sandbox, &options)?.id).map(|()| 0)
}

pub fn forward(session: &Session, sandbox: &str, listen: Option<IpAddr>, ports: [u16; 2]) -> Result<u8> {
    let id = session.client_for(sandbox)?.inspect(sandbox)?.id;
    session.with_agent(id.as_str(), |connect| guest::forward(connect, listen, ports))
}

pub fn copy(session: &Session, source: &OsStr, destination: &OsStr) -> Result<u8> {
    match (remote(source), remote(destination)) {
        (None, Some((id, path))) => session.with_agent(id, |to| guest::copy_in(to, source.as_ref(), path)),
        (Some((id, path)), None) => {
            session.with_agent(id, |from| guest::copy_out(from, path, destination.as_ref()))
        }
        _ => bail!(
            "write exactly one of the two paths as SB:PATH, and a local path that has a colon as ./PATH"
        ),
    }
}
