//! One entry of a list of destinations, as people write it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;

/// What guests call the host's loopback address.
pub const HOST_NAME: &str = "host.forkling.internal";

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0:?} is not a destination; write a domain such as pypi.org or *.github.com, an address, or a range such as \
     10.1.0.0/16, each with or without :PORT"
)]
/// An entry in a list of destinations that does not parse. Its message says what to write instead.
pub struct BadDestination(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub host: Host,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    /// Every name, and every public address.
    Public,
    /// One of IPv6 is accepted, and holds nothing that a guest can ask for.
    Range(IpNet),
    Name(String),
    /// The names that end in this, which starts with a dot or is empty.
    Suffix(String),
}

pub(crate) fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A last label that starts with a digit belongs to an address, or a mistyped one.
    name.len() < 254
        && name.split('.').all(is_label)
        && !name.rsplit('.').next().is_some_and(|last| last.starts_with(|c: char| c.is_ascii_digit()))
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(range) = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Some(Self::Range(range.trunc()));
        }
        match text.strip_suffix('.').unwrap_or(text) {
            "public" => Some(Self::Public),
            "localhost" => Some(Self::Range(IpAddr::from(Ipv4Addr::LOCALHOST).into())),
            "*" => Some(Self::Suffix(String::new())),
            name => match name.strip_prefix("*.") {
                Some(parent) => is_name(parent).then(|| Self::Suffix(format!(".{parent}"))),
                None => is_name(name).then(|| Self::Name(name.to_owned())),
            },
        }
    }

    /// The name, if it is a whole one.
    pub fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }

    /// A name that it has, if it is a domain or a wildcard.
    pub fn example(&self, only_wildcards: bool) -> Option<String> {
        match self {
            Self::Suffix(suffix) => Some(format!("any{suffix}")),
            _ => self.name().filter(|_| !only_wildcards).map(str::to_owned),
        }
    }

    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Public => true,
            Self::Range(_) => false,
            Self::Name(own) => own == name,
            Self::Suffix(suffix) => name.ends_with(suffix),
        }
    }
}

impl FromStr for Destination {
    type Err = BadDestination;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = text.trim().to_ascii_lowercase();
        let with_port = || {
            let (host, port) = plain.rsplit_once(':')?;
            let port = port.parse().ok().filter(|port| *port > 0)?;
            Some(Self { host: Host::parse(host)?, port: Some(port) })
        };
        let alone = Host::parse(&plain).map(|host| Self { host, port: None });
        alone.or_else(with_port).ok_or_else(|| BadDestination(text.to_owned()))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Public => write!(f, "public"),
            Host::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                write!(f, "{}", range.addr())
            }
            Host::Range(range) => write!(f, "{range}"),
            Host::Name(name) => write!(f, "{name}"),
            Host::Suffix(suffix) => write!(f, "*{suffix}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
