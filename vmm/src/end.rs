//! Why a worker is gone.

use serde::{Deserialize, Serialize};

/// The reason for a worker's exit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum End {
    /// The guest turned its machine off.
    #[error("the guest powered off")]
    PowerOff,
    /// The guest asked for a reboot, as Linux also does after a panic.
    #[error("the guest shut down")]
    Reset,
    /// The guest broke its processor. Holds the cause.
    #[error("the guest crashed on {0}")]
    Crashed(String),
    /// The host's side failed, or the worker was killed. Holds the cause.
    #[error("{0}")]
    Failed(String),
}
