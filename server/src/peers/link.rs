//! The connections to the daemon at one address.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Channel, Identity};

const OPENING: Duration = Duration::from_secs(10);
const MOST_IDLE: usize = 32;
/// Well within the time after which the other end closes it.
const LONGEST_IDLE: Duration = Duration::from_secs(60);

/// A connection, and when its last answer ended.
type Idle = (SendRequest<Body>, Instant);

pub(super) struct Link {
    pub address: SocketAddr,
    identity: Arc<Identity>,
    /// For each channel, the latest last.
    idle: [Mutex<Vec<Idle>>; 2],
    /// Ends all connections made so far. A machine that has lost its power closes none.
    cut: Mutex<CancellationToken>,
}

pub(super) struct Failure {
    pub error: io::Error,
    /// The request, if nothing of it was sent.
    pub unsent: Option<Request>,
}

impl Link {
    pub fn new(address: SocketAddr, identity: Arc<Identity>) -> Arc<Self> {
        Arc::new(Self { address, identity, idle: Default::default(), cut: Mutex::default() })
    }

    pub fn cut_signal(&self) -> CancellationToken {
        self.cut.lock().clone()
    }

    pub fn cut(&self) {
        std::mem::take(&mut *self.cut.lock()).cancel();
    }

    async fn connect(&self, channel: Channel) -> io::Result<SendRequest<Body>> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let (connector, name) = self.identity.connector(channel);
        let stream = TokioIo::new(connector.connect(name, stream).await?);
        let (sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(self.cut_signal().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(sender)
    }

    fn take_idle(&self, channel: Channel) -> Option<SendRequest<Body>> {
        let mut idle = self.idle[channel as usize].lock();
        idle.retain(|(sender, since)| sender.is_ready() && since.elapsed() < LONGEST_IDLE);
        idle.pop().map(|(sender, _)| sender)
    }

    pub async fn send(
        self: &Arc<Self>,
        channel: Channel,
        mut request: Request,
    ) -> Result<Response<Incoming>, Box<Failure>> {
        loop {
            let (mut sender, is_new) = match self.take_idle(channel) {
                Some(sender) => (sender, false),
                None => {
                    match timeout(OPENING, self.connect(channel)).await.map_err(io::Error::from).flatten() {
                        Ok(sender) => (sender, true),
                        Err(error) => return Err(Failure { error, unsent: Some(request) }.into()),
                    }
                }
            };
            let mut failure = match sender.try_send_request(request).await {
                Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                    tokio::spawn(self.clone().open_ahead(channel));
                    return Ok(response);
                }
                Ok(response) => {
                    tokio::spawn(self.clone().keep(channel, sender));
                    return Ok(response);
                }
                Err(failure) => failure,
            };
            match failure.take_message() {
                Some(unsent) if !is_new => request = unsent,
                unsent => {
                    return Err(Failure { error: io::Error::other(failure.into_error()), unsent }.into());
                }
            }
        }
    }

    /// Replaces a connection that a stream has taken, so that the next request waits for no handshake.
    async fn open_ahead(self: Arc<Self>, channel: Channel) {
        if let Ok(Ok(sender)) = timeout(OPENING, self.connect(channel)).await {
            self.keep(channel, sender).await;
        }
    }

    /// Keeps a connection for the next request, once its answer has ended.
    async fn keep(self: Arc<Self>, channel: Channel, mut sender: SendRequest<Body>) {
        if sender.ready().await.is_ok() {
            let mut idle = self.idle[channel as usize].lock();
            if idle.len() < MOST_IDLE {
                idle.push((sender, Instant::now()));
            }
        }
    }
}
