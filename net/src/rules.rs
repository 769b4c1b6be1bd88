//! What the operator opens, and what a sandbox closes again. Nothing here touches the network.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use ipnet::{IpNet, Ipv4Net};

use crate::destination::{BadDestination, Destination, HOST_NAME, Host};

const fn block(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

/// From IANA's registry of special-purpose addresses, but for those for documentation, which lead nowhere.
const NOT_PUBLIC: [Ipv4Net; 11] = [
    block([0, 0, 0, 0], 8),
    block([10, 0, 0, 0], 8),
    block([100, 64, 0, 0], 10),
    block([127, 0, 0, 0], 8),
    // Azure's platform services, which are at a public address.
    block([168, 63, 129, 16], 32),
    block([169, 254, 0, 0], 16),
    block([172, 16, 0, 0], 12),
    block([192, 0, 0, 0], 24),
    block([192, 168, 0, 0], 16),
    block([198, 18, 0, 0], 15),
    block([224, 0, 0, 0], 3),
];

/// Many sites share an address at these, so a domain opens them only to a protocol that names its site.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

/// Where a guest wants to go.
#[derive(Clone)]
pub(crate) struct Target {
    pub address: Ipv4Addr,
    /// `None` asks whether any port is open.
    pub port: Option<u16>,
    /// The names that have resolved to the address.
    pub names: Vec<String>,
    /// Whether the address is one of the host's.
    pub is_own: bool,
    /// Whether the protocol has named no server, so that `names` are only a guess.
    pub is_opaque: bool,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.names.first().filter(|_| self.closed_block().is_none() || !self.is_opaque) {
            Some(name) => write!(f, "{name}:{}", self.socket_address().port()),
            None => self.socket_address().fmt(f),
        }
    }
}

impl Target {
    pub fn socket_address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.address, self.port.unwrap_or(0))
    }

    /// The same place, for a protocol that has named its server.
    pub fn named(&self, name: &str) -> Self {
        Self { names: vec![name.to_owned()], is_opaque: false, ..*self }
    }

    /// If the address is not public, the widest range that opens it. `0.0.0.0/0` must not open everything.
    pub fn closed_block(&self) -> Option<IpNet> {
        let special = NOT_PUBLIC.into_iter().find(|block| block.contains(&self.address));
        special.or(self.is_own.then(|| self.address.into())).map(IpNet::V4)
    }
}

impl Destination {
    fn is_domain(&self) -> bool {
        matches!(self.host, Host::Name(_) | Host::Suffix(_))
    }

    /// A domain opens a port to any protocol only if it names that port.
    fn opens(&self, target: &Target) -> bool {
        let is_for_any = !self.is_domain() || self.port.is_some_and(|port| !WEB_PORTS.contains(&port));
        (is_for_any || !target.is_opaque) && self.has(target)
    }

    fn has(&self, target: &Target) -> bool {
        self.port.zip(target.port).is_none_or(|(own, wanted)| own == wanted)
            && match &self.host {
                Host::Public => target.closed_block().is_none(),
                Host::Range(range) => range.contains(&IpAddr::from(target.address)),
                host => target.names.iter().any(|name| host.has_name(name)),
            }
    }
}

fn parse(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Destination>, BadDestination> {
    entries.into_iter().map(|entry| entry.as_ref().parse()).collect()
}

/// The destinations that the operator opens to sandboxes. By default there are none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Egress(Vec<Destination>);

impl Egress {
    /// Each entry is `public`, a domain, `*.` and a domain, an address or a range, and may end in `:PORT`.
    pub fn parse(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, BadDestination> {
        parse(entries).map(Self)
    }

    /// Whether no destination is open.
    pub fn is_closed(&self) -> bool {
        self.0.is_empty()
    }

    /// What [`Self::parse`] reads as this.
    pub fn entries(&self) -> Vec<String> {
        self.0.iter().map(ToString::to_string).collect()
    }

    /// Whether the daemon itself may fetch from there for a build: from a public address, or one that is listed.
    /// `own` are this machine's.
    pub fn lets_builds_fetch(&self, name: &str, to: SocketAddr, own: &[Ipv4Addr]) -> bool {
        let address = match to.ip().to_canonical() {
            IpAddr::V4(address) => address,
            // As for guests.
            IpAddr::V6(_) => return false,
        };
        let target = Target {
            address,
            port: Some(to.port()),
            names: vec![name.to_owned()],
            is_own: own.contains(&address),
            is_opaque: false,
        };
        target.closed_block().is_none() || self.allows(&target)
    }

    pub(crate) fn allows(&self, target: &Target) -> bool {
        let block = target.closed_block();
        let is_explicit = |entry: &&Destination| {
            block.is_none_or(|block| matches!(&entry.host, Host::Range(range) if block.contains(range)))
        };
        self.0.iter().filter(is_explicit).any(|entry| entry.opens(target))
    }

    pub(crate) fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.0.iter().map(|entry| &entry.host)
    }

    pub(crate) fn allows_name(&self, name: &str) -> bool {
        name == HOST_NAME || self.0.iter().any(|entry| entry.host.has_name(name))
    }
}

/// A sandbox's own rules. They open nothing: what is denied is closed, unless it is also allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Narrowing {
    allow: Vec<Destination>,
    deny: Vec<Destination>,
}

impl Narrowing {
    /// Each entry is written as for [`Egress::parse`].
    pub fn parse(allow: &[String], deny: &[String]) -> Result<Self, BadDestination> {
        Ok(Self { allow: parse(allow)?, deny: parse(deny)? })
    }

    pub(crate) fn allows(&self, target: &Target) -> bool {
        let denies =
            |entry: &Destination| (target.port.is_some() || entry.port.is_none()) && entry.has(target);
        self.allow.iter().any(|entry| entry.opens(target)) || !self.deny.iter().any(denies)
    }

    /// Those that it allows.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.allow.iter().map(|entry| &entry.host)
    }

    pub(crate) fn denies_names(&self) -> bool {
        self.deny.iter().any(Destination::is_domain)
    }

    /// A query carries data out too, so one who denies everything denies that.
    pub(crate) fn allows_name(&self, name: &str) -> bool {
        let denies = |entry: &Destination| {
            let is_everything =
                matches!(entry.host, Host::Range(IpNet::V4(range)) if range.prefix_len() == 0);
            entry.port.is_none() && (is_everything || entry.host.has_name(name))
        };
        self.allow.iter().any(|entry| entry.host.has_name(name)) || !self.deny.iter().any(denies)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(address: &str, port: u16, name: &str) -> Target {
        let names = name.split_terminator(',').map(str::to_owned).collect();
        Target { address: address.parse().unwrap(), port: Some(port), names, is_own: false, is_opaque: false }
    }

    fn egress(list: &str) -> Egress {
        Egress::parse(list.split_terminator(',')).unwrap()
    }

    #[test]
    fn entries_read_as_people_write_them_or_are_refused() {
        let read = egress(" PyPI.org. ,*.GitHub.com:443,10.1.2.3/16,localhost:80,Public,::/0,*,1.2.3.4/32:5");
        let plain = "pypi.org *.github.com:443 10.1.0.0/16 127.0.0.1:80 public ::/0 * 1.2.3.4:5";
        assert_eq!(read.entries().join(" "), plain);
        assert_eq!(Egress::parse(read.entries()).unwrap(), read);
        for bad in [
            "",
            "https://pypi.org",
            "pypi.org/simple",
            "10.0.0",
            "300.1.1.1",
            "1.1.1.1/33",
            "a:0",
            "a*.b",
            "a b",
        ] {
            assert!(Egress::parse([bad]).unwrap_err().to_string().contains("is not a destination"), "{bad}");
        }
    }

    #[test]
    fn what_is_not_public_opens_only_to_a_range_of_its_own() {
        let wide = egress("public,0.0.0.0/0,128.0.0.0/1,*,inside.test");
        for address in
            ["10.1.2.3", "127.0.0.1", "169.254.169.254", "100.100.100.200", "168.63.129.16", "0.0.0.0"]
        {
            assert!(!wide.allows(&target(address, 80, "inside.test")), "{address}");
            assert!(egress(address).allows(&target(address, 80, "")), "{address}");
        }
        let own = Target { is_own: true, ..target("203.0.113.7", 22, "") };
        assert!(!wide.allows(&own) && egress("203.0.113.7:22").allows(&own));
        assert!(
            wide.allows(&target("203.0.113.7", 22, "")) && !egress("").allows(&target("203.0.113.7", 22, ""))
        );
    }

    #[test]
    fn a_domain_opens_its_own_addresses_and_ports() {
        let list = egress("pypi.org:443,*.github.com");
        let allows = |port, name| list.allows(&target("203.0.113.7", port, name));
        assert!(allows(443, "other.test,pypi.org") && allows(22, "a.b.github.com"));
        assert!(
            !allows(80, "pypi.org") && !allows(443, "") && !allows(443, "github.com,notpypi.org,xgithub.com")
        );
        assert!(list.allows_name("pypi.org") && !list.allows_name("key.pypi.org"));
    }

    #[test]
    fn a_protocol_that_names_no_server_needs_its_own_port_in_the_entry() {
        let opens = |entry, port| {
            egress(entry).allows(&Target { is_opaque: true, ..target("203.0.113.7", port, "a.test") })
        };
        assert!(opens("a.test:22", 22) && opens("public", 443));
        assert!(!opens("a.test", 22) && !opens("a.test", 443) && !opens("a.test:443", 443));
    }

    #[test]
    fn a_sandboxs_allowance_beats_its_denial() {
        let rules = |allow: &str, deny: &str| Narrowing::parse(&[allow.into()], &[deny.into()]).unwrap();
        let only = rules("pypi.org", "0.0.0.0/0");
        assert!(
            only.allows(&target("203.0.113.7", 1, "pypi.org")) && !only.allows(&target("203.0.113.7", 1, ""))
        );
        assert!(only.allows_name("pypi.org") && !only.allows_name("example.org"));
        let but = rules("203.0.113.7", "203.0.113.0/24");
        assert!(but.allows(&target("203.0.113.7", 1, "")) && !but.allows(&target("203.0.113.8", 1, "")));
        assert!(but.allows(&target("198.51.100.1", 1, "")) && but.allows_name("example.org"));
    }
}
