//! A guest's UDP flows. Each has a socket of its own, which hears only from the address that it sent to.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Interest, Registry};

use crate::endpoints::{Context, Endpoints};
use crate::gate::{Gate, Permit};
use crate::wire::Wire;

/// A further one takes the place of the one that has been quiet longest.
const MAX_FLOWS: usize = 256;
const IDLE: Duration = Duration::from_secs(120);
const DATAGRAMS_PER_ROUND: usize = 64;

#[derive(Default)]
pub(crate) struct Flows(HashMap<Endpoints, Flow>);

struct Flow {
    permit: Permit,
    outside: UdpSocket,
    /// The start of the guest's first packet, by which it knows a refusal for its own.
    first: Vec<u8>,
    used: Instant,
    readable: bool,
}

impl Flows {
    pub fn receive(&mut self, ends: Endpoints, data: &[u8], packet: &[u8], context: Context<'_>) {
        if !self.0.contains_key(&ends) {
            self.open(ends, packet, context.gate, context.registry);
        }
        let sent = self.0.get_mut(&ends).map(|flow| {
            flow.used = Instant::now();
            flow.outside.send(data)
        });
        if sent.is_none_or(|sent| sent.is_err_and(|error| error.kind() != ErrorKind::WouldBlock)) {
            context.wire.refuse(packet);
        }
    }

    fn open(&mut self, ends: Endpoints, packet: &[u8], gate: &Gate, registry: &Registry) -> Option<()> {
        let permit = gate.open_udp(ends.other)?;
        if self.0.len() >= MAX_FLOWS {
            let oldest = *self.0.iter().min_by_key(|(_, flow)| flow.used)?.0;
            self.0.remove(&oldest);
        }
        let mut outside = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0).into()).ok()?;
        outside.connect(permit.address.into()).ok()?;
        registry.register(&mut outside, ends.token(), Interest::READABLE).ok()?;
        let first = packet[..packet.len().min(128)].to_vec();
        self.0.insert(ends, Flow { permit, outside, first, used: Instant::now(), readable: false });
        Some(())
    }

    pub fn wake(&mut self, ends: Endpoints) {
        self.0.entry(ends).and_modify(|flow| flow.readable = true);
    }

    pub fn close_forbidden(&mut self, gate: &Gate) {
        self.0.retain(|_, flow| gate.still_allows(&flow.permit.target));
    }

    /// Passes answers on, and says how soon to be called again without any news.
    pub fn work(&mut self, buffer: &mut [u8], wire: &mut Wire) -> Option<Duration> {
        self.0.retain(|_, flow| flow.used.elapsed() < IDLE);
        for (ends, flow) in self.0.iter_mut().filter(|(_, flow)| flow.readable) {
            for _ in 0..DATAGRAMS_PER_ROUND {
                if wire.is_full() || !flow.readable {
                    break;
                }
                match flow.outside.recv(buffer) {
                    Ok(len) => wire.send_datagram(ends.other, ends.guest_port, &buffer[..len]),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => flow.readable = false,
                    Err(_) => wire.refuse(&flow.first),
                }
                flow.used = Instant::now();
            }
        }
        self.0.values().map(|flow| if flow.readable && !wire.is_full() { Duration::ZERO } else { IDLE }).min()
    }
}
