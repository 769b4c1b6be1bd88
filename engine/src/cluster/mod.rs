//! Who may run a sandbox: this daemon alone, or whichever of several on one bucket has written its name there.
//!
//! The bucket decides. The daemons of a fleet also talk to one another, but only to learn things sooner and to pass work
//! on. `docs/architecture.md` has the rules, and `docs/formats.md` the objects.

mod collector;
mod entry;
mod feed;
mod fleet;
mod holds;
mod index;
mod lease;
mod membership;
mod names;
mod objects;
mod ownership;
mod questions;
mod records;
mod session;
mod uploads;

pub(crate) use entry::{Body, Entry, Known, Manifests};
pub(crate) use feed::Batch;
pub(crate) use fleet::Fleet;
pub use fleet::{FleetConfig, PeerStatus, Transport};
pub(crate) use lease::rank;
pub(crate) use names::Claim;
pub(crate) use ownership::{Cluster, Ownership};
pub(crate) use questions::{Question, Seed};
pub(crate) use records::{ANCESTORS, Records, put_heard};
pub(crate) use session::{REQUESTS, Session};
