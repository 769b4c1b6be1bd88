//! The daemon's own connections to the outside. Their threads and trusted authorities are made at first use.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

/// A guest's own keep-alives end in the daemon, so these stand in for them outside. They hold a NAT's entry, which
/// can expire after four idle minutes, and find a peer that is gone.
const KEEP_ALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEP_ALIVE_PROBES: u32 = 8;
/// For look-ups, which block.
const MAX_BLOCKING_THREADS: usize = 64;

#[derive(Default)]
pub(crate) struct Outside {
    runtime: OnceLock<Runtime>,
    connector: OnceLock<TlsConnector>,
}

#[allow(deprecated, reason = "its successor takes minutes to build, and on some hosts CMake")]
pub(crate) fn crypto() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub(crate) fn set_up(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEP_ALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEP_ALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, KEEP_ALIVE_PROBES)?;
    Ok(sockopt::set_socket_keepalive(&socket, true)?)
}

pub(crate) async fn dial(address: SocketAddrV4) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    set_up(&stream).map(|()| stream)
}

impl Outside {
    pub fn runtime(&self) -> io::Result<&Runtime> {
        if let Some(runtime) = self.runtime.get() {
            return Ok(runtime);
        }
        let mut builder = Builder::new_multi_thread();
        let runtime =
            builder.thread_name("proxy").max_blocking_threads(MAX_BLOCKING_THREADS).enable_all().build()?;
        if let Err(second) = self.runtime.set(runtime) {
            second.shutdown_background();
        }
        self.runtime()
    }

    /// Succeeds only if the server proves to be `name` to one of this machine's authorities.
    pub async fn secure(&self, name: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let connector = self.connector.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let builder = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
            let config = builder.expect("ring has ciphers for each").with_root_certificates(roots);
            Arc::new(config.with_no_client_auth()).into()
        });
        connector.connect(ServerName::try_from(name.to_owned()).map_err(io::Error::other)?, stream).await
    }
}

impl Drop for Outside {
    /// The last to let go may be one of the runtime's own tasks, which cannot wait for it.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
