//! The one place that decides whether a guest may go somewhere, and tells its user.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::network::GATEWAY;
use parking_lot::Mutex;

use crate::Route;
use crate::injection::Injection;
use crate::names::Names;
use crate::outside::Outside;
use crate::rules::{Egress, Narrowing, Target};

/// Programs retry, and ask for each name several times over.
const REPEAT_AFTER: Duration = Duration::from_secs(10);
/// So many different lines are logged in that time.
const MAX_LINES: usize = 256;

/// What all of a daemon's guests share.
pub(crate) struct HostNetwork {
    pub egress: Egress,
    pub route: Route,
    pub daemon_port: Option<u16>,
    pub outside: Outside,
}

/// All that one sandbox has set for its way out.
#[derive(Clone, Default)]
pub struct Policy {
    /// What it closes of the operator's destinations.
    pub narrowing: Narrowing,
    /// What is put into its requests.
    pub injection: Injection,
    /// Whether the log gets what it reached, besides what it was denied.
    pub logs_all: bool,
}

/// What a line of the log is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The guest was let through.
    Reached,
    /// It was not.
    Denied,
}

type Log = Box<dyn Fn(Verdict, &str) + Send + Sync>;

/// Applies both sets of rules for one guest.
pub(crate) struct Gate {
    pub host: Arc<HostNetwork>,
    pub policy: Mutex<Arc<Policy>>,
    pub names: Mutex<Names>,
    /// When the names in the rules were last looked up for this guest.
    pub refreshed_at: tokio::sync::Mutex<Option<Instant>>,
    log: Log,
    logged_at: Mutex<HashMap<String, Instant>>,
}

/// An allowed destination. It keeps the names that allowed it, which may be forgotten while it is in use.
pub(crate) struct Permit {
    /// What to connect to.
    pub address: SocketAddrV4,
    pub target: Target,
}

/// What is to become of a TCP connection.
pub(crate) enum Plan {
    Direct(Permit),
    /// The proxy must see its name, or change it.
    Inspect(Target),
}

fn by_operator(entry: impl Display) -> String {
    format!(
        "the operator can allow it with `forkling serve --egress {entry}`, or `egress` in the home's config.toml"
    )
}

fn by_sandbox(entry: impl Display) -> String {
    format!(
        "this sandbox's own rules close it; allow it with `--allow {entry}` at creation, or E2B's `allow_out`"
    )
}

impl Gate {
    pub fn new(host: Arc<HostNetwork>, policy: Policy, log: Log) -> Self {
        let policy = Arc::new(policy).into();
        let names = Names::new().into();
        Self { host, policy, names, refreshed_at: Default::default(), log, logged_at: Mutex::default() }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().clone()
    }

    fn write(&self, verdict: Verdict, line: String) {
        let mut logged_at = self.logged_at.lock();
        logged_at.retain(|_, time| time.elapsed() < REPEAT_AFTER);
        if logged_at.contains_key(&line) || logged_at.len() > MAX_LINES {
            return;
        }
        match logged_at.len() {
            MAX_LINES => (self.log)(verdict, "too much happens to log it all; some is left out"),
            _ => (self.log)(verdict, &line),
        }
        logged_at.insert(line, Instant::now());
    }

    /// Always gives `None`, for the caller to return.
    pub fn deny<T>(&self, what: impl Display, why: impl Display) -> Option<T> {
        self.write(Verdict::Denied, format!("denied {what}: {why}"));
        None
    }

    pub fn reached(&self, what: impl Display) {
        if self.policy().logs_all {
            self.write(Verdict::Reached, format!("reached {what}"));
        }
    }

    /// A place that the guest asks for, with the names that it has looked up for it.
    pub fn target(&self, address: Ipv4Addr, port: u16) -> Target {
        let address = if address == GATEWAY { Ipv4Addr::LOCALHOST } else { address };
        let names = self.names.lock().of(address);
        Target { address, port: Some(port), names, is_own: self.host.route.is_own(address), is_opaque: true }
    }

    /// Says why not, if the rules close it. `entry` is what would open it.
    fn judge(&self, target: &Target, entry: impl Display) -> Result<(), String> {
        if target.is_own && target.port == self.host.daemon_port {
            return Err("that is the daemon, which no sandbox may reach".to_owned());
        }
        if !self.host.egress.allows(target) {
            return Err(by_operator(entry));
        }
        if self.policy().narrowing.allows(target) { Ok(()) } else { Err(by_sandbox(entry)) }
    }

    pub fn allows(&self, target: &Target) -> bool {
        self.judge(target, "").is_ok()
    }

    /// `protocol` is only for the log.
    pub fn permit(&self, protocol: &str, target: Target) -> Option<Permit> {
        let what = format_args!("{protocol} to {target}");
        if let Err(mut why) = self.judge(&target, &target) {
            if self.allows(&Target { is_opaque: false, ..target.clone() }) {
                why.insert_str(0, "a domain without a port allows only TLS with its name and HTTP; ");
            }
            return self.deny(what, why);
        }
        let address = self.host.route.to(target.socket_address());
        let address = address.or_else(|| self.deny(what, "the emulated host uses that address itself"))?;
        Some(Permit { address, target })
    }

    pub fn open_udp(&self, wanted: SocketAddrV4) -> Option<Permit> {
        let permit = self.permit("UDP", self.target(*wanted.ip(), wanted.port()));
        permit.inspect(|permit| self.reached(format_args!("UDP to {}", permit.target)))
    }

    pub fn open_tcp(&self, wanted: SocketAddrV4) -> Option<Plan> {
        let target = self.target(*wanted.ip(), wanted.port());
        let Policy { narrowing, injection, logs_all } = &*self.policy();
        let needs_proxy = match self.allows(&target) {
            true => *logs_all || !injection.is_empty() || narrowing.denies_names(),
            false => self.some_name_allows(&target, false),
        };
        if needs_proxy { Some(Plan::Inspect(target)) } else { self.permit("TCP", target).map(Plan::Direct) }
    }

    /// Whether the rules would allow the target under one of their own names, or only of their wildcards.
    pub fn some_name_allows(&self, target: &Target, only_wildcards: bool) -> bool {
        let policy = self.policy();
        let mut hosts = self.host.egress.hosts().chain(policy.narrowing.hosts());
        hosts.any(|host| host.example(only_wildcards).is_some_and(|name| self.allows(&target.named(&name))))
    }

    /// The whole names in the rules that this guest may look up.
    pub fn listed_names(&self) -> Vec<String> {
        let policy = self.policy();
        let names = self.host.egress.hosts().chain(policy.narrowing.hosts()).filter_map(|host| host.name());
        let is_open = |name: &&str| self.host.egress.allows_name(name) && policy.narrowing.allows_name(name);
        names.filter(is_open).map(str::to_owned).collect()
    }

    /// For when the sandbox's rules have changed.
    pub fn still_allows(&self, target: &Target) -> bool {
        self.policy().narrowing.allows(target)
    }

    pub fn may_look_up(&self, name: &str) -> Option<()> {
        let what = format_args!("DNS for {name}");
        if !self.host.egress.allows_name(name) {
            return self.deny(what, by_operator(name));
        }
        if self.policy().narrowing.allows_name(name) { Some(()) } else { self.deny(what, by_sandbox(name)) }
    }

    /// The address to give the guest for an allowed name that has resolved to `address`, if it may have it.
    pub fn resolved(&self, name: &str, address: Ipv4Addr) -> Option<Ipv4Addr> {
        let HostNetwork { egress, route, .. } = &*self.host;
        let is_own = route.is_own(address);
        if !egress.allows(&Target {
            address,
            port: None,
            names: vec![name.to_owned()],
            is_own,
            is_opaque: false,
        }) {
            let why = format!("it resolves to {address}, which is not public; {}", by_operator(address));
            return self.deny(format_args!("DNS for {name}"), why);
        }
        self.names.lock().learn(name, address);
        Some(if address == Ipv4Addr::LOCALHOST { GATEWAY } else { address })
    }
}
