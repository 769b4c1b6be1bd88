//! A sandbox's way out: a user-mode network stack, and the rules that govern it.
//!
//! A guest's TCP connections and UDP flows end here, in the daemon, which opens ordinary sockets for those that
//! the rules allow. So it needs no privilege, and nothing is set up for a guest until it sends its first frame.

mod destination;
mod dns;
mod gate;
mod names;
mod resolver;
mod route;
mod rules;
mod stack;
mod switch;
mod tcp;
mod udp;
mod wire;

pub use destination::BadDestination;
pub use route::Route;
pub use rules::{Egress, Narrowing};
pub use switch::{Link, Network};

/// What guests call the host's loopback address.
pub const HOST_NAME: &str = "host.forkling.internal";
