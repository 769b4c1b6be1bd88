//! The two addresses on a guest's network. Every sandbox has the same, so a fork has nothing to change.
//!
//! They come from the block that RFC 7335 sets aside for links inside one host, which no real network uses.

use std::net::Ipv4Addr;

/// The guest's own address.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// The router and the name server. Its other ports stand for those of the host's loopback address.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
/// The length of the network's prefix.
pub const PREFIX_LEN: u8 = 29;
