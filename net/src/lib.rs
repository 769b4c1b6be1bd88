//! A sandbox's way out: a user-mode network stack, and the rules that govern it.
//!
//! A guest's TCP connections and UDP flows end here, in the daemon, which opens ordinary sockets for those that
//! the rules allow. So it needs no privilege, and nothing is set up for a guest until it sends its first frame.
//!
//! There are two sets of rules, and a destination must pass both. The operator's [`Egress`] opens destinations
//! for all guests. Each sandbox's [`Narrowing`] can close some of them again. A connection that only a
//! domain allows, or that may carry a secret, goes through the egress proxy, as its sandbox's [`Policy`] says.
//!
//! # Example
//!
//! ```
//! use std::os::fd::OwnedFd;
//! use std::os::unix::net::UnixDatagram;
//! use std::sync::Arc;
//!
//! use forkling_net::{Egress, Narrowing, Network, Policy, Route};
//!
//! let network = Network::start(Egress::parse(["pypi.org:443", "*.github.com"])?, Route::Direct, None)?;
//!
//! // The guest's network card gets the other socket, and sends one Ethernet frame in each message.
//! let (wire, _card) = UnixDatagram::pair()?;
//! let link = network.attach(Arc::new(OwnedFd::from(wire)), Policy::default(), |_, line| eprintln!("{line}"))?;
//!
//! // From now on this guest may reach only PyPI.
//! let narrowing = Narrowing::parse(&["pypi.org".into()], &["0.0.0.0/0".into()])?;
//! link.set_policy(Policy { narrowing, ..Policy::default() });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]

mod authority;
mod destination;
mod dns;
mod endpoints;
mod gate;
mod injection;
mod names;
mod outside;
mod post;
mod proxy;
mod resolver;
mod route;
mod rules;
mod stack;
mod switch;
mod tcp;
mod udp;
mod wire;

pub use authority::ProxyAuthority;
pub use destination::{BadDestination, HOST_NAME};
pub use gate::{Policy, Verdict};
pub use injection::{Domains, Injection, RANDOM_PREFIX, SecretValue, Vault, placeholder, references};
pub use post::Url;
pub use route::Route;
pub use rules::{Egress, Narrowing};
pub use switch::{Link, Network};
