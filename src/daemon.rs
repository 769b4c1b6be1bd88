//! `serve`, `start`, `setup`, `env`, `ca`, `stop`, `drain` and `status`.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forkling_engine::{Caches, Config, CreateOptions, ErrorKind, Route, format_size};
use forkling_image::Image;
use forkling_server::{Authority, Client, FleetOptions, Host, ServeOptions, Status};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

use crate::arguments::{ServeArguments, SetupOptions};
use crate::config::{ConfigFile, destinations, egress_is_closed};
use crate::output::{print, print_json};
use crate::prerequisites::{boot, build_kernel, check_tools, ensure_kernel, with_disks};
use crate::progress;
use crate::session::{POLL, Session};
use crate::templates::shape_of;

pub fn serve(session: &Session, arguments: ServeArguments) -> Result<u8> {
    if arguments.tied {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    if arguments.detached {
        detach()?;
    }
    forkling_server::start_telemetry(arguments.log_json, arguments.log_level);
    let inside = arguments.inside_emulated_host;
    let mut engine = Config::new(session.home.clone(), session.cache.clone());
    // The same settings as flags, for the daemon inside the emulated host.
    let mut flags = vec![format!("--log-level={}", arguments.log_level)];
    flags.extend(arguments.log_json.then(|| "--log-json".to_owned()));
    engine.lazy = !arguments.eager;
    flags.extend(arguments.eager.then(|| "--eager".to_owned()));
    engine.cpu_baseline = arguments.cpu_baseline;
    flags.extend(arguments.cpu_baseline.map(|level| format!("--cpu-baseline={level}")));
    if let Some(ms) = arguments.recovery_delay {
        engine.recovery_delay = (ms > 0).then(|| Duration::from_millis(ms));
        let delay = if ms > 0 { format!("{ms}ms") } else { "off".to_owned() };
        flags.push(format!("--recovery-delay={delay}"));
    }
    // The daemon outside has read the file, and QEMU is set up for what it found.
    let file = if inside { ConfigFile::default() } else { ConfigFile::read(&session.home)? };
    engine.egress = file.egress(&arguments.egress)?;
    engine.webhook_targets = file.webhook_targets(&arguments.webhook_target)?;
    engine.folders =
        arguments.folder.iter().map(|json| serde_json::from_str(json)).collect::<Result<_, _>>()?;
    engine.folders.extend(file.folders.clone());
    engine.store = file.store(arguments.store.as_deref())?;
    for (flag, given, setting) in [
        ("memory-reserve", arguments.memory_reserve, &mut engine.memory_reserve_bytes),
        ("warm-cache", arguments.warm_cache, &mut engine.warm_cache_bytes),
        ("cache-size", arguments.cache_size.or(file.cache_size()?), &mut engine.disk_cache_bytes),
    ] {
        *setting = given.unwrap_or(*setting);
        flags.extend(given.map(|bytes| format!("--{flag}={bytes}B")));
    }
    if inside {
        engine.route = Route::Nested { gateway: forkling_emulator::GATEWAY, own: arguments.own_address };
    }
    // The command that starts a daemon has told the user of the host already.
    let host = if arguments.detached || inside {
        Host::choose()?
    } else {
        session.host_telling(|notice| tracing::warn!("{notice}"))?
    };
    let ServeArguments { listen: address, port, behind_tls_proxy, domain, .. } = arguments;
    let tls = arguments.tls_cert.zip(arguments.tls_key);
    let fleet = arguments.fleet_secret_file.map(|secret_file| FleetOptions {
        peers: destinations(&arguments.peers),
        secret_file,
        volumes: arguments.volumes,
        drain_time: Duration::from_millis(arguments.drain_time),
    });
    let key_file = arguments.key_file;
    let options = ServeOptions {
        engine,
        host,
        address,
        port,
        tls,
        behind_tls_proxy,
        domain,
        key_file,
        fleet,
        inside,
        flags,
    };
    forkling_server::serve(options)?;
    Ok(0)
}

/// A daemon that kept a pipe of the script that started it would keep that script waiting.
#[allow(unsafe_code)] // close_range.
fn detach() -> Result<()> {
    rustix::process::setsid().context("cannot leave the terminal's session")?;
    // SAFETY: this runs first in the process, so nothing in it owns a descriptor above standard error.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    Ok(())
}

pub fn start(session: &Session, json: bool) -> Result<u8> {
    let client = session.client()?;
    let Status { url, pid, .. } = client.status();
    if json {
        print_json(&serde_json::json!({ "url": url, "pid": pid, "key": client.key() }))
    } else {
        print(url).map(|()| 0)
    }
}

/// The SDKs give up on a request after a minute, so what takes longer is done here first.
pub fn environment(session: &Session) -> Result<u8> {
    let advice = "set FORKLING_KEY to one of its keys instead of FORKLING_PROJECT";
    ensure!(session.project().is_none(), "the SDKs know a project only by their key; {advice}");
    if !session.is_remote() {
        setup(session, &SetupOptions::default())?;
    }
    let client = session.client()?;
    let Status { url, domain, egress, .. } = client.status();
    // With any of these missing, some calls would go to E2B's own hosts.
    let urls = ["API_URL", "SANDBOX_URL", "VOLUME_API_URL"].map(|name| (name, url.as_str()));
    for (name, value) in urls.into_iter().chain([("API_KEY", client.key()), ("DOMAIN", domain)]) {
        print(format!("export E2B_{name}='{}'", value.replace('\'', r"'\''")))?;
    }
    print("unset E2B_DEBUG")?;
    if egress.is_empty() && !session.is_remote() {
        eprintln!("forkling: {}", egress_is_closed(&session.home));
    }
    Ok(0)
}

pub fn authority(session: &Session) -> Result<u8> {
    print(Authority::certificate_file(&session.home)?.display()).map(|()| 0)
}

pub fn stop(session: &Session) -> Result<u8> {
    end(session, Client::shut_down)
}

pub fn drain(session: &Session) -> Result<u8> {
    // The last daemon may have ended before it had uploaded everything.
    if session.home.has_store() {
        session.client()?;
    }
    end(session, Client::drain)
}

/// Returns once the daemon's process is gone. With none running there is nothing to do.
fn end(session: &Session, request: fn(&Client) -> forkling_engine::Result<()>) -> Result<u8> {
    let _spinner = progress::spinner("pausing every sandbox");
    if session.is_remote() {
        return request(&session.client()?).context("the daemon runs on").map(|()| 0);
    }
    // A daemon that holds the lock and is not ready is either starting or stopping.
    while session.home.is_locked() {
        if let Some(client) = session.running_client()? {
            let pid = i32::try_from(client.status().pid).ok().and_then(Pid::from_raw);
            let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            request(&client).context("the daemon runs on, so as to lose nothing")?;
            if let Some(process) = process {
                let mut exit = [rustix::event::PollFd::new(&process, rustix::event::PollFlags::IN)];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut exit, None))?;
            }
            break;
        }
        sleep(POLL);
    }
    Ok(0)
}

pub fn status(session: &Session, json: bool) -> Result<u8> {
    let home = session.home.path().display();
    let client = session
        .running_client()?
        .with_context(|| format!("no daemon is serving {home}; the next command that needs one starts it"))?;
    let status = client.status();
    let caches = match client.caches() {
        Err(error) if error.kind() == ErrorKind::Forbidden => None,
        caches => Some(caches?),
    };
    let daemons = if status.is_in_fleet && caches.is_some() { client.daemons()? } else { Vec::new() };
    if json {
        let mut both = serde_json::to_value(status)?;
        both["caches"] = serde_json::to_value(caches)?;
        both["daemons"] = serde_json::to_value(daemons)?;
        return print_json(&both);
    }
    let Status { pid, host, url, egress, store, .. } = status;
    let egress = if egress.is_empty() { "closed".to_owned() } else { egress.join(", ") };
    let host = host.as_str();
    if session.is_remote() {
        print(format!(
            "host    {host}\nurl     {url}\nproject {}\negress  {egress}",
            client.project_info()?.name
        ))?;
    } else {
        print(format!("pid     {pid}\nhost    {host}\nurl     {url}\nhome    {home}\negress  {egress}"))?;
    }
    if let Some(store) = store {
        print(format!("store   {store}"))?;
    }
    for daemon in daemons {
        let [reserved, memory] = [daemon.reserved_memory_bytes, daemon.memory_bytes].map(format_size);
        let state = match (daemon.is_draining, daemon.has_room) {
            (true, _) => "draining",
            (_, true) => "ready",
            (_, false) => "full",
        };
        print(format!(
            "daemon  {} {state}, {} running, {reserved} of {memory} reserved",
            daemon.daemon, daemon.running
        ))?;
    }
    let Some(Caches { warm_bytes, warm_limit_bytes, layer_bytes, kept_workers, standbys, .. }) = caches
    else {
        return Ok(0);
    };
    let [warm, limit, layers] = [warm_bytes, warm_limit_bytes, layer_bytes].map(format_size);
    print(format!("warm    {warm} of {limit} (kept workers: {kept_workers}, standbys: {standbys})"))?;
    print(format!("layers  {layers} in RAM")).map(|()| 0)
}

/// Builds and boots all that the default templates need.
pub fn setup(session: &Session, options: &SetupOptions) -> Result<u8> {
    let mut templates = Vec::from_iter(options.templates.iter().map(String::as_str));
    if templates.is_empty() {
        templates.extend(Image::USUAL.map(Image::name));
    }
    let source = options.kernel_source.as_deref();
    if session.is_remote() {
        ensure!(
            source.is_none() && !options.cache_only,
            "those flags are for this machine's cache; unset FORKLING_URL"
        );
    } else {
        check_tools(&session.cache, source.is_none(), &templates, !options.cache_only)?;
        with_disks(&session.cache, &templates, || match source {
            Some(_) => build_kernel(&session.cache, source),
            None => ensure_kernel(&session.cache),
        })?;
    }
    if !options.cache_only {
        let client = session.client()?;
        for template in templates {
            let mut options = CreateOptions::default();
            options.template = template.to_owned();
            options.shape = shape_of(session, template)?;
            boot(&client, &options)?;
        }
    }
    Ok(0)
}
