//! The two ends of a TCP connection or UDP flow, which also make its token for polling, and what it takes to open one.

use std::net::SocketAddrV4;
use std::sync::Arc;

use forkling_protocol::network::GATEWAY;
use mio::{Registry, Token};

use crate::gate::Gate;
use crate::resolver;
use crate::wire::Wire;

/// Where a guest finds its name server.
pub(crate) const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, resolver::PORT);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Endpoints {
    pub guest_port: u16,
    pub other: SocketAddrV4,
}

impl Endpoints {
    /// A TCP and a UDP socket with the same ends share a token, which only costs a needless wake-up.
    pub fn token(self) -> Token {
        let address = self.other.ip().to_bits();
        let ports = u32::from(self.other.port()) << 16 | u32::from(self.guest_port);
        Token((address as usize) << 32 | ports as usize)
    }

    pub fn of(Token(token): Token) -> Self {
        let [a, b, c, d, e, f, g, h] = token.to_be_bytes();
        let other = SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([e, f]));
        Self { guest_port: u16::from_be_bytes([g, h]), other }
    }
}

/// What a packet from the guest may need: leave to open a socket, a place to poll that, and a way to answer.
pub(crate) struct Context<'a> {
    pub gate: &'a Arc<Gate>,
    pub registry: &'a Registry,
    pub wire: &'a mut Wire,
}
