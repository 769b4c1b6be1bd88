//! Where one connection may go, once its name is known, and the socket that leads there.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::task::{JoinSet, spawn_blocking};

use crate::gate::Gate;
use crate::rules::{Target, WEB_PORTS};
use crate::{outside, resolver};

/// How often the rules' own names are looked up for a guest that uses an address which it has not looked up.
const REFRESH: Duration = Duration::from_secs(30);

/// What the log calls the protocols that name their server.
pub(super) const TLS: &str = "TLS";
pub(super) const HTTP: &str = "HTTP";

pub(super) struct Passage {
    pub gate: Arc<Gate>,
    pub target: Target,
    /// What has been allowed, which the stack checks again when the rules change.
    pub allowed: Arc<Mutex<Option<Target>>>,
    /// Connected to `target`, and not yet used.
    pub spare: Option<TcpStream>,
}

/// Looks a name up, and notes the addresses that the guest may have for it.
async fn look_up(gate: Arc<Gate>, name: String) -> Vec<Ipv4Addr> {
    let work = move || {
        let found = resolver::addresses(&name).unwrap_or_default().into_iter();
        let found =
            found.filter_map(|address| if let IpAddr::V4(address) = address { Some(address) } else { None });
        found.filter(|address| gate.resolved(&name, *address).is_some()).collect()
    };
    spawn_blocking(work).await.unwrap_or_default()
}

impl Passage {
    fn port(&self) -> u16 {
        self.target.socket_address().port()
    }

    fn may_be_allowed(&self) -> bool {
        self.gate.allows(&Target { is_opaque: false, ..self.target.clone() })
    }

    /// Whether any protocol may pass.
    pub fn is_open(&self) -> bool {
        self.gate.allows(&self.target)
    }

    /// Decides whether the guest's `connect` succeeds. A guest may have its address from before a pause or a fork.
    pub async fn begin(&mut self) -> Option<()> {
        if !self.may_be_allowed() {
            let mut refreshed_at = self.gate.refreshed_at.lock().await;
            if refreshed_at.is_none_or(|time| time.elapsed() > REFRESH) {
                let names = self.gate.listed_names().into_iter();
                JoinSet::from_iter(names.map(|name| look_up(self.gate.clone(), name))).join_all().await;
                *refreshed_at = Some(Instant::now());
            }
            self.target = self.gate.target(self.target.address, self.port());
        }
        if !self.may_be_allowed()
            && WEB_PORTS.contains(&self.port())
            && self.gate.some_name_allows(&self.target, true)
        {
            // No packet goes to the address before a name vouches for it.
            return Some(());
        }
        let permit = self.gate.permit("TCP", Target { is_opaque: false, ..self.target.clone() })?;
        self.spare = Some(outside::dial(permit.address).await.ok()?);
        Some(())
    }

    /// Allows a protocol that names no server.
    pub fn admit_other(&self) -> Option<()> {
        let permit = self.gate.permit("TCP", self.target.clone())?;
        self.gate.reached(format_args!("TCP to {}", permit.target));
        *self.allowed.lock() = Some(permit.target);
        Some(())
    }

    /// Allows the server `name`. Returns whether the passage now leads to another address, which is that name's.
    pub async fn admit(&mut self, protocol: &str, name: &str) -> Option<bool> {
        let mut named = self.target.named(name);
        let mut has_moved = false;
        // A certificate proves a name. Without one, a rule's headers need the name's own address.
        let needs_address = protocol == HTTP && self.gate.policy().injection.has_rule_for(name);
        if self.is_open() && !needs_address {
            named.names.extend(self.target.names.clone());
        } else if !self.target.names.contains(&named.names[0]) {
            self.gate.may_look_up(name)?;
            let addresses = look_up(self.gate.clone(), name.to_owned()).await;
            let first = addresses
                .first()
                .or_else(|| self.gate.deny(format_args!("{protocol} to {named}"), "it has no address"))?;
            has_moved = !addresses.contains(&self.target.address);
            self.target = self.gate.target(if has_moved { *first } else { self.target.address }, self.port());
            self.spare.take_if(|_| has_moved);
            named = self.target.named(name);
        }
        let permit = self.gate.permit(protocol, named)?;
        self.gate.reached(format_args!("{protocol} to {}", permit.target));
        *self.allowed.lock() = Some(permit.target);
        Some(has_moved)
    }

    /// A connection to what has been admitted.
    pub async fn connect(&mut self) -> io::Result<TcpStream> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        let address = self.gate.host.route.to(self.target.socket_address());
        outside::dial(address.ok_or(io::ErrorKind::HostUnreachable)?).await
    }
}
