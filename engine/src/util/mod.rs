//! Threads, locks, time and randomness. Nothing here knows what a sandbox is.

mod background;
mod keyed_locks;
mod parallel;
mod random;
mod time;

pub(crate) use background::{BackgroundTask, calling};
pub(crate) use keyed_locks::{KeyGuard, KeyedLocks};
pub(crate) use parallel::{in_parallel, on_threads, try_on_threads};
pub(crate) use random::{jitter, random_bytes, random_name, random_uuid, uuid};
pub(crate) use time::{now_ms, rfc3339, unix_ms, uptime};
