//! This crate's errors, which are all `io::Error`s.

use std::io;
use std::path::Path;

/// Returns early with an [`invalid`] error of that format, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(crate::error::invalid(format!($($message)+)));
        }
    };
}

/// The error for an archive that is damaged, hostile or not supported.
pub fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// Names the file in an error, unless the fault is the connection's.
pub(crate) fn at(path: &Path, error: io::Error) -> io::Error {
    if error.get_ref().is_some_and(|inner| inner.is::<forkling_protocol::Error>()) {
        return error;
    }
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
