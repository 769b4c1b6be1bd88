//! The addresses on a guest's network, and whom it trusts there. Every sandbox has the same, so a fork has nothing to change.
//!
//! They come from the block that RFC 7335 sets aside for links inside one host, which no real network uses.

use std::net::Ipv4Addr;

/// The guest's own address.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// The router and the name server. Its other ports stand for those of the host's loopback address.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
/// The length of the network's prefix.
pub const PREFIX_LEN: u8 = 29;

/// The guest's file of trusted certificate authorities.
pub const AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The certificate of the egress proxy's authority, where `update-ca-certificates` finds it.
pub const PROXY_AUTHORITY: &str = "/usr/local/share/ca-certificates/forkling-proxy.crt";
