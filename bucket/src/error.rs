//! Why a request to the bucket failed.

/// A result with this crate's error.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed request, or an address that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address, a setting or the data is unusable, so trying again will not help.
    #[error("{0}")]
    Invalid(String),
    /// The object does not exist. Holds its URL.
    #[error("{0} is not in the store")]
    Missing(String),
    /// A conditional write found the object other than expected.
    #[error("{0} was changed by another daemon")]
    Changed(String),
    /// The store refused or did not answer. Trying again later may help.
    #[error("the store failed on {object}: {cause}")]
    Failed {
        /// The object's URL.
        object: String,
        /// What the store or the network reported.
        cause: String,
    },
}

/// The innermost cause, such as a refused connection, is the one that says what to do.
pub(crate) fn explain(error: &dyn std::error::Error) -> String {
    let text = error.to_string();
    let cause = std::iter::successors(error.source(), |cause| cause.source()).last().map(ToString::to_string);
    let text =
        cause.filter(|cause| !text.contains(cause)).map_or(text.clone(), |cause| format!("{text}: {cause}"));
    let text = text.trim_start_matches("Generic S3 error: ").trim_start_matches("Generic GCS error: ");
    Vec::from_iter(text.split_whitespace()).join(" ")
}
