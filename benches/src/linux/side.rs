//! What the Linux rows ask of Forkling and of Firecracker, so that both get the same work.

use std::any::Any;
use std::time::Duration;

use anyhow::Result;

use crate::row::Figures;
use crate::subject::Stream;

/// Guests and checkpoints are named by the strings that these calls return.
pub trait Side: Any {
    /// Starts a guest from the warmed template.
    fn create(&mut self) -> Result<String>;
    fn remove(&mut self, guest: &str) -> Result<()>;
    /// A stream for one request to the guest's agent.
    fn agent(&mut self, guest: &str) -> Result<Box<dyn Stream>>;

    /// Stops a guest, and returns once it is saved.
    fn pause(&mut self, guest: &str) -> Result<()>;
    fn resume(&mut self, guest: &str) -> Result<()>;
    /// Copies a running guest, which runs on. It must be removed before its child is forked or paused.
    fn fork(&mut self, guest: &str) -> Result<String>;

    /// Keeps the state of a running guest, which runs on.
    fn checkpoint(&mut self, guest: &str) -> Result<String>;
    fn fork_checkpoint(&mut self, checkpoint: &str) -> Result<String>;
    fn rollback(&mut self, guest: &str, checkpoint: &str) -> Result<()>;

    /// Does the work between requests that the side does not do by itself.
    fn tidy(&mut self) -> Result<()> {
        Ok(())
    }

    /// The longest that the side sits idle while it still has background work to do.
    fn longest_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// The milliseconds that the side has spent in each of its own phases so far, if it tells.
    fn phase_totals(&self) -> Result<Option<Figures>> {
        Ok(None)
    }

    /// What its caches hold now.
    fn caches(&self) -> Result<Figures>;
}
