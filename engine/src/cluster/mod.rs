//! Who may run a sandbox: this daemon alone, or whichever of several on one bucket has written its name there.
//!
//! Daemons never talk to one another. `docs/architecture.md` has the rules, and `docs/formats.md` the objects.

mod collector;
mod entry;
mod holds;
mod lease;
mod membership;
mod objects;
mod ownership;
mod records;
mod session;
mod uploads;

pub(crate) use entry::{Body, Entry, Manifests};
pub(crate) use ownership::{Cluster, Ownership};
pub(crate) use records::{Known, Records};
pub(crate) use session::{REQUESTS, Session};
