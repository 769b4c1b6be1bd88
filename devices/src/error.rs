//! What can fail on the host's side. A guest's mistakes are answered to the guest instead.

use std::io;

/// A result whose error is this crate's by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to make, run or restore the devices.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A system call failed.
    #[error("cannot {operation}")]
    System {
        /// The operation, as a phrase such as "create a doorbell".
        operation: &'static str,
        /// The operating system's error.
        source: io::Error,
    },
    /// A component found no saved state for itself. Holds the section that it asked for.
    #[error("the saved state has no section `{0}`")]
    MissingSection(String),
    /// A section was left over after every component had taken its own. Holds the first such section.
    #[error("the saved state has an unknown or repeated section `{0}`")]
    UnexpectedSection(String),
    /// A section was saved in a version that this build cannot read.
    #[error("saved section `{name}` has version {found}, and this build reads version {supported}")]
    SectionVersion {
        /// The section's name.
        name: String,
        /// The version that it was saved in.
        found: u32,
        /// The version that this build reads.
        supported: u32,
    },
    /// A section does not decode, or describes a state that its component cannot be in.
    #[error("saved section `{name}` is invalid: {reason}")]
    InvalidSection {
        /// The section's name.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
}

impl Error {
    pub(crate) fn system<E: Into<io::Error>>(operation: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { operation, source: source.into() }
    }

    pub(crate) fn invalid(name: &str, reason: impl ToString) -> Self {
        Self::InvalidSection { name: name.to_owned(), reason: reason.to_string() }
    }
}
