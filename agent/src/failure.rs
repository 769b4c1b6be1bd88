//! Turns system errors into failures that name the operation.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use forkling_protocol::{Error, Failure, FailureKind};

pub type Result<T> = std::result::Result<T, Error>;

pub fn failure(kind: FailureKind, message: impl Into<String>) -> Error {
    Failure::new(kind, message).into()
}

pub trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let kind = match error.kind() {
                ErrorKind::NotFound => FailureKind::NotFound,
                ErrorKind::AlreadyExists => FailureKind::AlreadyExists,
                ErrorKind::PermissionDenied => FailureKind::PermissionDenied,
                ErrorKind::InvalidInput | ErrorKind::InvalidData | ErrorKind::IsADirectory => {
                    FailureKind::Invalid
                }
                ErrorKind::StorageFull => FailureKind::DiskFull,
                _ => FailureKind::Other,
            };
            failure(kind, format!("{what}: {error}"))
        })
    }
}
