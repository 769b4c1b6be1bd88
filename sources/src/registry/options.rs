//! How to reach and log in to a registry.

/// A login for a registry. It has no `Debug`, so that it stays out of logs.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    /// The account's name.
    pub username: String,
    /// Its password or access token.
    pub password: String,
}

/// The settings of one [`pull`](super::pull).
#[derive(Clone, Default)]
pub struct Options {
    /// Without these the pull is anonymous. See [`Credentials::from_docker_config`].
    pub credentials: Option<Credentials>,
    /// Allows plain HTTP to a registry that is not on loopback.
    pub plain_http: bool,
}
