//! Keeps the catalog and a shared bucket in step. Without a bucket, it only looks up what the registry has.
//!
//! The catalog stays the daemon's working copy. Its changes are pushed to the bucket, each on the condition that nobody
//! else wrote first. Of what others wrote, the daemon hears through the feed, and pulls what it comes to use.

mod background;
mod follow;
mod lookup;
mod places;
mod pull;
mod push;
mod release;
mod replicator;

pub(crate) use replicator::{Readable, Replicator};
