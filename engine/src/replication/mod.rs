//! Keeps the catalog and a shared bucket in step. Without a bucket, it only looks up what the registry has.
//!
//! The catalog stays the daemon's working copy. Its changes are pushed to the bucket, each on the condition that nobody
//! else wrote first, and what others wrote is pulled into it.

mod pull;
mod push;
mod replicator;

pub(crate) use replicator::Replicator;
