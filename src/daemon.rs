//! `serve`, `env`, `stop`, `drain` and `status`.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use forkling_engine::{Config, Route, format_size};
use forkling_server::{Client, Host, ServeOptions, Status};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

use crate::arguments::{ServeArguments, SetupOptions};
use crate::config::{ConfigFile, egress_is_closed};
use crate::output::print;
use crate::session::{POLL, Session};
use crate::{progress, setup};

pub fn serve(session: &Session, arguments: &ServeArguments) -> Result<u8> {
    let &ServeArguments {
        listen,
        port,
        ref tls_cert,
        ref tls_key,
        behind_tls_proxy,
        ref domain,
        log_json,
        log_level,
        eager,
        memory_reserve,
        warm_cache,
        recovery_delay,
        cpu_baseline,
        ref egress,
        ref store,
        cache_size,
        ref own_address,
        detached,
        tied,
        inside_emulated_host,
    } = arguments;
    if tied {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    if detached {
        detach()?;
    }
    forkling_server::start_telemetry(log_json, log_level);
    let mut engine = Config::new(session.home.clone(), session.cache.clone());
    engine.lazy = !eager;
    engine.cpu_baseline = cpu_baseline;
    engine.memory_reserve_bytes = memory_reserve.unwrap_or(engine.memory_reserve_bytes);
    engine.warm_cache_bytes = warm_cache.unwrap_or(engine.warm_cache_bytes);
    if let Some(ms) = recovery_delay {
        engine.recovery_delay = (ms > 0).then(|| Duration::from_millis(ms));
    }
    // The daemon outside has read the file, and QEMU is set up for what it found.
    let file = if inside_emulated_host { ConfigFile::default() } else { ConfigFile::read(&session.home)? };
    engine.egress = file.egress(egress)?;
    engine.store = file.store(store.as_deref())?;
    let cache_size = cache_size.or(file.cache_size()?);
    engine.disk_cache_bytes = cache_size.unwrap_or(engine.disk_cache_bytes);
    if inside_emulated_host {
        engine.route = Route::Nested { gateway: forkling_emulator::GATEWAY, own: own_address.clone() };
    }
    // The command that starts a daemon has told the user of the host already.
    let host = if detached || inside_emulated_host { Host::choose()? } else { session.host()? };
    let mut options = ServeOptions::new(engine, host);
    options.address = listen;
    options.port = port;
    options.inside = inside_emulated_host;
    options.tls = tls_cert.clone().zip(tls_key.clone());
    options.domain = domain.clone();
    options.behind_tls_proxy = behind_tls_proxy;
    options.flags.extend(
        log_json.then(|| "--log-json".to_owned()).into_iter().chain([format!("--log-level={log_level}")]),
    );
    if eager {
        options.flags.push("--eager".to_owned());
    }
    options.flags.extend(memory_reserve.map(|bytes| format!("--memory-reserve={bytes}B")));
    options.flags.extend(warm_cache.map(|bytes| format!("--warm-cache={bytes}B")));
    options.flags.extend(recovery_delay.map(|ms| match ms {
        0 => "--recovery-delay=off".to_owned(),
        _ => format!("--recovery-delay={ms}ms"),
    }));
    options.flags.extend(cpu_baseline.map(|level| format!("--cpu-baseline={level:?}")));
    options.flags.extend(cache_size.map(|bytes| format!("--cache-size={bytes}B")));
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

/// The SDKs give up on a request after a minute, so what takes longer is done here first.
pub fn environment(session: &Session) -> Result<u8> {
    setup::setup(session, &SetupOptions { kernel_source: None, cache_only: false })?;
    let client = session.client()?;
    let Status { url, domain, egress, .. } = client.status();
    // With any of these missing, some calls would go to E2B's own hosts.
    let variables = [
        ("API_URL", url.as_str()),
        ("SANDBOX_URL", url),
        ("VOLUME_API_URL", url),
        ("API_KEY", client.key()),
        ("DOMAIN", domain),
    ];
    for (name, value) in variables {
        print(format!("export E2B_{name}='{}'", value.replace('\'', r"'\''")))?;
    }
    print("unset E2B_DEBUG")?;
    if egress.is_empty() {
        eprintln!("forkling: {}", egress_is_closed(&session.home));
    }
    Ok(0)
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
    // A daemon that holds the lock and is not ready is either starting or stopping.
    while session.home.is_locked() {
        if let Some(client) = Client::of(&session.home)? {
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
    let client = Client::of(&session.home)?
        .with_context(|| format!("no daemon is serving {home}; the next command that needs one starts it"))?;
    let status = client.status();
    let caches = client.caches()?;
    if json {
        let mut both = serde_json::to_value(status)?;
        both["caches"] = serde_json::to_value(caches)?;
        print(serde_json::to_string_pretty(&both)?)?;
    } else {
        print(format!(
            "pid     {}\nhost    {}\nurl     {}\nhome    {home}\negress  {}",
            status.pid,
            status.host.as_str(),
            status.url,
            if status.egress.is_empty() { "closed".to_owned() } else { status.egress.join(", ") }
        ))?;
        if let Some(store) = &status.store {
            print(format!("store   {store}"))?;
        }
        let [warm, limit, layers] =
            [caches.warm_bytes, caches.warm_limit_bytes, caches.layer_bytes].map(format_size);
        print(format!(
            "warm    {warm} of {limit} (kept workers: {}, standbys: {})\nlayers  {layers} in RAM",
            caches.kept_workers, caches.standbys
        ))?;
    }
    Ok(0)
}
