//! One connection through the proxy, from the guest's first packet to its end.

use std::io::{self, Cursor};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes, join};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::http;
use super::passage::{Passage, TLS};
use super::sniff::{Protocol, identify};
use crate::gate::Gate;
use crate::rules::Target;

const BUFFER: usize = 32 << 10;
/// For the rest of a hello that has begun.
const HELLO_TIME: Duration = Duration::from_secs(30);
/// For what a guest that has closed its connection sent last.
const LAST_BYTES: Duration = Duration::from_secs(60);

/// The stack's hold on a connection. The proxy sends one byte to accept it, or hangs up to refuse it.
pub(crate) struct Inspected {
    /// What the proxy has allowed, once it knows.
    pub allowed: Arc<Mutex<Option<Target>>>,
    /// Set by the side that fails, since the socket between them can only end.
    pub is_cut: watch::Sender<bool>,
    _is_held: tokio::sync::oneshot::Sender<()>,
}

/// Also returns the stack's end of the connection.
pub(crate) fn start(gate: &Arc<Gate>, target: Target) -> io::Result<(Inspected, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    [&ours, &theirs].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
    let (held, dropped) = tokio::sync::oneshot::channel();
    let inspected = Inspected { allowed: Arc::default(), is_cut: watch::Sender::new(false), _is_held: held };
    let passage = Passage { gate: gate.clone(), target, allowed: inspected.allowed.clone(), spare: None };
    let is_cut = inspected.is_cut.clone();
    gate.host.outside.runtime()?.spawn(async move {
        let Ok(mut guest) = UnixStream::from_std(ours) else { return };
        let mut cut = is_cut.subscribe();
        let has_ended_well = tokio::select! {
            biased;
            _ = cut.wait_for(|is_cut| *is_cut) => false,
            served = serve(passage, &mut guest) => served.is_some(),
            () = async { _ = dropped.await; sleep(LAST_BYTES).await } => false,
        };
        is_cut.send_replace(!has_ended_well);
    });
    Ok((inspected, theirs.into()))
}

/// Reads until it is clear what the connection carries. A server that speaks first settles that too.
async fn sniff(passage: &Passage, guest: &mut UnixStream, start: &mut Vec<u8>) -> Option<Protocol> {
    let server_speaks = async {
        match &passage.spare {
            Some(server) => _ = server.peek(&mut [0]).await,
            None => sleep(HELLO_TIME).await,
        }
    };
    start.reserve(4096);
    tokio::select! {
        biased;
        read = guest.read_buf(start) => read.ok()?,
        () = server_speaks => return Some(Protocol::Other),
    };
    loop {
        if let Some(protocol) = identify(start, passage.is_open()) {
            return Some(protocol);
        }
        if !matches!(timeout(HELLO_TIME, guest.read_buf(start)).await, Ok(Ok(1..))) {
            return Some(Protocol::Other);
        }
    }
}

/// Gives nothing if the guest is to see a reset.
async fn serve(mut passage: Passage, guest: &mut UnixStream) -> Option<()> {
    passage.begin().await?;
    guest.write_all(&[0]).await.ok()?;
    let mut start = Vec::new();
    let protocol = sniff(&passage, guest, &mut start).await?;
    let (rest, writer) = guest.split();
    let guest = join(Cursor::new(start).chain(rest), writer);
    let policy = passage.gate.policy();
    match protocol {
        Protocol::Tls(name) => {
            passage.admit(TLS, &name).await?;
            if policy.injection.concerns(&name) {
                let acceptor = policy.injection.authority().and_then(|authority| authority.acceptor(&name));
                let accepted = timeout(HELLO_TIME, acceptor.ok()?.accept(guest)).await.ok()?;
                let why = "the program does not trust the proxy's certificate, or does not speak HTTP/1.1";
                let guest =
                    accepted.ok().or_else(|| passage.gate.deny(format_args!("{TLS} to {name}"), why))?;
                return http::serve(passage, Some(name), guest).await;
            }
        }
        Protocol::Http => return http::serve(passage, None, guest).await,
        Protocol::Other => passage.admit_other()?,
    }
    relay(guest, passage.connect().await.ok()?).await
}

/// Data that was cut short must not look complete, so the server gets a reset unless all ends well.
async fn relay(mut guest: impl AsyncRead + AsyncWrite + Unpin, mut server: TcpStream) -> Option<()> {
    sockopt::set_socket_linger(&server, Some(Duration::ZERO)).ok()?;
    copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER, BUFFER).await.ok()?;
    sockopt::set_socket_linger(&server, None).ok()
}
