//! The one place that decides whether a guest may go somewhere, and tells its user when it may not.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::network::GATEWAY;
use parking_lot::Mutex;

use crate::names::Names;
use crate::rules::Target;
use crate::{Egress, Narrowing, Route};

/// Programs retry, and ask for each name several times over.
const REPEAT_AFTER: Duration = Duration::from_secs(10);
const REMEMBERED: usize = 256;

/// What all of a daemon's guests share.
pub(crate) struct Outside {
    pub egress: Egress,
    pub route: Route,
    pub daemon_port: Option<u16>,
    pub names: Mutex<Names>,
}

pub(crate) struct Gate {
    outside: Arc<Outside>,
    pub narrowing: Mutex<Narrowing>,
    log: Box<dyn Fn(&str) + Send + Sync>,
    told: Mutex<HashMap<String, Instant>>,
}

/// An open way out. It keeps the names that opened it, which the daemon may forget before it closes.
pub(crate) struct Pass {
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
    pub fn new(outside: Arc<Outside>, narrowing: Narrowing, log: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        Self { outside, narrowing: narrowing.into(), log, told: Mutex::default() }
    }

    /// Always gives `None`, for the caller to return.
    pub fn deny<T>(&self, what: impl std::fmt::Display, why: impl std::fmt::Display) -> Option<T> {
        let (line, mut told) = (format!("denied {what}: {why}"), self.told.lock());
        if told.get(&line).is_none_or(|time| time.elapsed() > REPEAT_AFTER) {
            (self.log)(&line);
            if told.len() >= REMEMBERED {
                told.clear();
            }
            told.insert(line, Instant::now());
        }
        None
    }

    /// `protocol` is only for the log.
    pub fn open(&self, protocol: &str, wanted: SocketAddrV4) -> Option<Pass> {
        let Outside { egress, route, daemon_port, names } = &*self.outside;
        let address = if *wanted.ip() == GATEWAY { Ipv4Addr::LOCALHOST } else { *wanted.ip() };
        let real = SocketAddrV4::new(address, wanted.port());
        let (what, is_own) = (format!("{protocol} to {real}"), route.is_own(address));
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
        Some(Pass { address, target })
    }

    /// For when the sandbox's rules have changed.
    pub fn still_allows(&self, pass: &Pass) -> bool {
        self.narrowing.lock().allows(&pass.target)
    }

    pub fn may_look_up(&self, name: &str) -> Option<()> {
        let what = format_args!("DNS for {name}");
        if !self.outside.egress.allows_name(name) {
            return self.deny(what, by_operator(name));
        }
        self.narrowing.lock().allows_name(name).then_some(()).or_else(|| self.deny(what, by_sandbox(name)))
    }

    /// The address to give the guest for an allowed name that has resolved to `address`, if it may have it.
    pub fn resolved(&self, name: &str, address: Ipv4Addr) -> Option<Ipv4Addr> {
        let Outside { egress, route, names, .. } = &*self.outside;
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
