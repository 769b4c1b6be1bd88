//! Why a worker is gone.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The reason for a worker's exit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// The guest turned its machine off.
    PowerOff,
    /// The guest asked for a reboot, as Linux also does after a panic.
    Reset,
    /// The guest broke its processor. Holds the cause.
    Crashed(String),
    /// The host's side failed, or the worker was killed. Holds the cause.
    Failed(String),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerOff => f.write_str("the guest powered off"),
            Self::Reset => f.write_str("the guest shut down"),
            Self::Crashed(cause) => write!(f, "the guest crashed on {cause}"),
            Self::Failed(cause) => f.write_str(cause),
        }
    }
}
