//! What a handler may need of the connections on either side of it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use forkling_engine::{Error, Result};
use tokio::sync::OwnedSemaphorePermit;

/// Counts a connection for as long as any clone lives, which an upgraded connection must see to.
#[derive(Clone)]
pub(crate) struct ConnectionPermit {
    pub _permit: Arc<OwnedSemaphorePermit>,
    pub has_tls: bool,
    /// What else is to last as long as the request's upgraded connection.
    pub companions: Vec<Arc<dyn Send + Sync>>,
}

/// Hands a socket to a guest over to the runtime.
pub(crate) fn into_async(stream: UnixStream) -> Result<tokio::net::UnixStream> {
    stream.set_nonblocking(true).map_err(Error::failed)?;
    tokio::net::UnixStream::from_std(stream).map_err(Error::failed)
}
