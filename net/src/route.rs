//! How this process reaches the real machine's network.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, UdpSocket};

use ipnet::Ipv4Net;

/// Where the daemon runs, which decides how it reaches the addresses that guests ask for.
#[derive(Clone, Debug, Default)]
pub enum Route {
    /// On the real machine.
    #[default]
    Direct,
    /// From inside the emulated host, through QEMU's own /24.
    Nested {
        /// Stands for the real machine's 127.0.0.1.
        gateway: Ipv4Addr,
        /// What [`Route::own_addresses`] gave on the real machine.
        own: Vec<Ipv4Addr>,
    },
}

impl Route {
    /// The IPv4 addresses of this machine's interfaces.
    pub fn own_addresses() -> std::io::Result<Vec<Ipv4Addr>> {
        let v4 = |interface: if_addrs::Interface| {
            if let IpAddr::V4(ip) = interface.ip() { Some(ip) } else { None }
        };
        Ok(if_addrs::get_if_addrs()?.into_iter().filter_map(v4).collect())
    }

    pub(crate) fn is_own(&self, address: Ipv4Addr) -> bool {
        address.is_loopback()
            || match self {
                // This sends nothing. The kernel reaches an address of its own from that address.
                Self::Direct => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).map_or(true, |socket| {
                    let source = socket.connect((address, 9)).and_then(|()| socket.local_addr());
                    source.is_ok_and(|source| source.ip() == address)
                }),
                Self::Nested { own, .. } => own.contains(&address),
            }
    }

    /// What to connect to for `real`, unless it cannot be reached from here.
    pub(crate) fn to(&self, real: SocketAddrV4) -> Option<SocketAddrV4> {
        match *self {
            Self::Direct => Some(real),
            Self::Nested { gateway, .. } if *real.ip() == Ipv4Addr::LOCALHOST => {
                Some(SocketAddrV4::new(gateway, real.port()))
            }
            Self::Nested { gateway, .. } => Some(real).filter(|real| {
                !real.ip().is_loopback() && !Ipv4Net::new_assert(gateway, 24).contains(real.ip())
            }),
        }
    }
}
