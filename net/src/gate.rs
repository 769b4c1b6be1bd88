//! The one place that decides whether a guest may go somewhere, and tells its user when it may not.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::network::GATEWAY;
use parking_lot::Mutex;

use crate::Route;
use crate::names::Names;
use crate::rules::{Egress, Narrowing, Target};

/// Programs retry, and ask for each name several times over.
const REPEAT_AFTER: Duration = Duration::from_secs(10);
const REMEMBERED: usize = 256;

/// What all of a daemon's guests share.
pub(crate) struct HostNetwork {
    pub egress: Egress,
    pub route: Route,
    pub daemon_port: Option<u16>,
    pub names: Mutex<Names>,
}

/// Gets a line for each denial.
type Log = Box<dyn Fn(&str) + Send + Sync>;

/// Applies both sets of rules for one guest, and logs each denial.
pub(crate) struct Gate {
    outside: Arc<HostNetwork>,
    pub narrowing: Mutex<Narrowing>,
    log: Log,
    logged_at: Mutex<HashMap<String, Instant>>,
}

/// An allowed destination. It keeps the names that allowed it, which the daemon may forget while it is in
/// use.
pub(crate) struct Permit {
    pub address: SocketAddrV4,
    target: Target,
}

fn by_operator(entry: impl std::fmt::Display) -> String {
    format!(
        "the operator can allow it with `forkling serve --egress {entry}`, or `egress` in the home's config.toml"
    )
}

fn by_sandbox(entry: impl std::fmt::Display) -> String {
    format!(
        "this sandbox's own rules close it; allow it with `--allow {entry}` at creation, or E2B's `allow_out`"
    )
}

impl Gate {
    pub fn new(outside: Arc<HostNetwork>, narrowing: Narrowing, log: Log) -> Self {
        Self { outside, narrowing: narrowing.into(), log, logged_at: Mutex::default() }
    }

    /// Always gives `None`, for the caller to return.
    pub fn deny<T>(&self, what: impl std::fmt::Display, why: impl std::fmt::Display) -> Option<T> {
        let line = format!("denied {what}: {why}");
        let mut logged_at = self.logged_at.lock();
        if logged_at.get(&line).is_none_or(|time| time.elapsed() > REPEAT_AFTER) {
            (self.log)(&line);
            if logged_at.len() >= REMEMBERED {
                logged_at.clear();
            }
            logged_at.insert(line, Instant::now());
        }
        None
    }

    /// `protocol` is only for the log.
    pub fn open(&self, protocol: &str, wanted: SocketAddrV4) -> Option<Permit> {
        let HostNetwork { egress, route, daemon_port, names } = &*self.outside;
        let address = if *wanted.ip() == GATEWAY { Ipv4Addr::LOCALHOST } else { *wanted.ip() };
        let real = SocketAddrV4::new(address, wanted.port());
        let what = format!("{protocol} to {real}");
        let is_own = route.is_own(address);
        let target = Target { address, port: Some(real.port()), names: names.lock().of(address), is_own };
        if is_own && target.port == *daemon_port {
            return self.deny(what, "that is the daemon, which no sandbox may reach");
        }
        if !egress.allows(&target) {
            return self.deny(what, by_operator(real));
        }
        if !self.narrowing.lock().allows(&target) {
            return self.deny(what, by_sandbox(real));
        }
        let address =
            route.to(real).or_else(|| self.deny(what, "the emulated host uses that address itself"))?;
        Some(Permit { address, target })
    }

    /// For when the sandbox's rules have changed.
    pub fn still_allows(&self, permit: &Permit) -> bool {
        self.narrowing.lock().allows(&permit.target)
    }

    pub fn may_look_up(&self, name: &str) -> Option<()> {
        let what = format_args!("DNS for {name}");
        if !self.outside.egress.allows_name(name) {
            return self.deny(what, by_operator(name));
        }
        if self.narrowing.lock().allows_name(name) { Some(()) } else { self.deny(what, by_sandbox(name)) }
    }

    /// The address to give the guest for an allowed name that has resolved to `address`, if it may have it.
    pub fn resolved(&self, name: &str, address: Ipv4Addr) -> Option<Ipv4Addr> {
        let HostNetwork { egress, route, names, .. } = &*self.outside;
        let target =
            Target { address, port: None, names: vec![name.to_owned()], is_own: route.is_own(address) };
        if !egress.allows(&target) {
            let why = format!("it resolves to {address}, which is not public; {}", by_operator(address));
            return self.deny(format_args!("DNS for {name}"), why);
        }
        names.lock().learn(name, address);
        Some(if address == Ipv4Addr::LOCALHOST { GATEWAY } else { address })
    }
}
