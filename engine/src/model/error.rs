//! The engine's one error type: a kind for programs, and a message for people.

use std::fmt::Display;
use std::path::Path;

use forkling_bucket::Error as BucketError;
use forkling_sources::Error as SourceError;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// An [`ErrorKind::Failed`], from the arguments of `format!`.
macro_rules! failed {
    ($($message:tt)*) => { $crate::Error::failed(format!($($message)*)) };
}

/// The same for [`ErrorKind::Invalid`].
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::invalid(format!($($message)*)) };
}

/// The same for [`ErrorKind::Conflict`].
macro_rules! conflict {
    ($($message:tt)*) => { $crate::Error::conflict(format!($($message)*)) };
}

/// The result of a call to the engine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The message names the cause and, where there is something to do, what.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize, ToSchema)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The causes that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// No sandbox or template has that name.
    NotFound,
    /// The request is wrong in itself, or passes a limit.
    Invalid,
    /// The sandbox or home is not in a state that allows it.
    Conflict,
    /// The kernel or a disk image has not been built yet.
    NeedsSetup,
    /// The host has no room for it now.
    Exhausted,
    /// The caller's key or project may not do that.
    Forbidden,
    /// It would pass one of the project's quotas.
    Quota,
    /// The project is making requests faster than its quota allows.
    RateLimited,
    /// The sandbox's daemon was lost, and it has gone back to a recovery point. The next request is carried out.
    WentBack,
    /// The host or the guest failed.
    #[serde(other)]
    Failed,
}

impl Error {
    /// An error of that kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Its cause, for programs.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An error that is not the caller's fault.
    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// For `map_err`: names the file operation that failed.
    pub fn on_file<E: Display>(action: &str, path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| failed!("cannot {action} {}: {cause}", path.display())
    }

    /// No sandbox has that id or name.
    pub fn no_sandbox(reference: &str) -> Self {
        Self::not_found(format!("there is no sandbox {reference:?}; `forkling ls` lists them"))
    }

    /// No template has that name.
    pub fn no_template(reference: &str) -> Self {
        Self::not_found(format!("there is no template {reference:?}; `forkling template ls` lists them"))
    }

    /// The caller may not do that.
    pub fn forbidden(message: impl Display) -> Self {
        Self::new(ErrorKind::Forbidden, message)
    }

    pub(crate) fn not_found(message: impl Display) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn conflict(message: impl Display) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn during(self, operation: impl Display) -> Self {
        Self::new(self.kind, format!("{operation}: {}", self.message))
    }
}

/// Converts another crate's errors. Those that match a pattern get its kind, and the rest are failures.
macro_rules! from_crate {
    ($source:ident $(, $pattern:pat => $kind:ident)*) => {
        impl From<$source::Error> for Error {
            fn from(error: $source::Error) -> Self {
                match error {
                    $($pattern => Self::new(ErrorKind::$kind, error),)*
                    _ => Self::failed(error),
                }
            }
        }
    };
}

from_crate!(forkling_bucket, BucketError::Invalid(_) => Invalid, BucketError::Changed(_) => Conflict);
from_crate!(forkling_guest_kernel);
from_crate!(forkling_protocol);
from_crate!(forkling_snapshot, forkling_snapshot::Error::BadExport(_) => Invalid);
from_crate!(forkling_sources, SourceError::Invalid(_) | SourceError::Dockerfile { .. } => Invalid);
from_crate!(forkling_vmm);

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        failed!("the catalog failed: {error}")
    }
}
