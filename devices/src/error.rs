//! What can fail on the host's side. A guest's mistakes are answered to the guest instead.

use std::io;

/// A failure to make, run or restore the devices.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation}")]
    System { operation: &'static str, source: io::Error },
    #[error("the saved state has no section `{name}`")]
    MissingSection { name: String },
    #[error("the saved state has an unknown or repeated section `{name}`")]
    UnexpectedSection { name: String },
    #[error("saved section `{name}` has version {found}, and this build reads version {supported}")]
    SectionVersion { name: String, found: u32, supported: u32 },
    #[error("saved section `{name}` is invalid: {reason}")]
    InvalidSection { name: String, reason: String },
}

impl Error {
    pub(crate) fn system<E: Into<io::Error>>(operation: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { operation, source: source.into() }
    }

    pub(crate) fn invalid(name: &str, reason: impl ToString) -> Self {
        Self::InvalidSection { name: name.to_owned(), reason: reason.to_string() }
    }
}
