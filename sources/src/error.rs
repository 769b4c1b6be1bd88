//! Why a source cannot be used.

use std::fmt::Display;
use std::io;
use std::io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};

/// A result whose error is this crate's by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is whole by itself. It may quote an archive or a registry: escape it before showing it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input is malformed, damaged, over a limit or not supported.
    #[error("{0}")]
    Invalid(String),
    /// An instruction is malformed or not supported.
    #[error("line {line}: {message}")]
    Dockerfile {
        /// The line on which the instruction starts, counted from 1.
        line: usize,
        /// What is wrong with it.
        message: String,
    },
    /// The server refuses, or lacks what was asked for.
    #[error("{0}")]
    Registry(String),
    /// The server cannot be reached, or cannot answer just now.
    #[error("{message}")]
    Unavailable {
        /// Why.
        message: String,
        /// How long it asks to be left alone.
        retry_after: Option<std::time::Duration>,
    },
    /// Reading or writing failed, through no fault of the input.
    #[error("{what}: {cause}")]
    Io {
        /// What failed, such as "cannot read image.tar".
        what: String,
        /// The underlying error.
        cause: io::Error,
    },
}

/// Returns early with an [`Error::Invalid`] of that format.
macro_rules! bail {
    ($($message:tt)+) => { return Err(crate::error::Error::Invalid(format!($($message)+))) };
}

/// The same, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            bail!($($message)+);
        }
    };
}

pub(crate) trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let cause = error.into();
            let is_bad_input = matches!(cause.kind(), InvalidData | InvalidInput | UnexpectedEof);
            let what = what.to_string();
            if is_bad_input { Error::Invalid(format!("{what}: {cause}")) } else { Error::Io { what, cause } }
        })
    }
}
