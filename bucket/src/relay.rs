//! Hands credentials to a machine inside this one, which has none of the files and programs that they come from.
//!
//! The client connects to a port on loopback and sends a secret. The server answers in JSON, and closes.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use subtle::ConstantTimeEq;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::credentials::{Credentials, Keys};
use crate::variables::Variables;
use crate::{Error, Result};

/// Holds `ADDRESS:PORT/SECRET`.
pub(crate) const VARIABLE: &str = "FORKLING_STORE_RELAY";
const MAX_ANSWER: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(20);

type Secret = [u8; 32];

/// Serves until the process ends. Returns the variable for the machine inside.
pub(crate) fn start(credentials: Arc<Credentials>, gateway: Ipv4Addr) -> Result<(String, String)> {
    let start = || -> io::Result<String> {
        let mut secret = Secret::default();
        #[allow(deprecated, reason = "the provider that replaces it takes minutes to build")]
        let random = rustls::crypto::ring::default_provider().secure_random;
        random.fill(&mut secret).map_err(|_| io::Error::other("there are no random numbers"))?;
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = runtime.enter();
        let listener = TcpListener::from_std(listener)?;
        drop(entered);
        let serve = move || runtime.block_on(serve(listener, secret, credentials));
        thread::Builder::new().name("credentials".into()).spawn(serve)?;
        Ok(format!("{gateway}:{port}/{}", hex::encode(secret)))
    };
    let failed = |error| Error::Invalid(format!("cannot pass the store's credentials on: {error}"));
    Ok((VARIABLE.to_owned(), start().map_err(failed)?))
}

async fn serve(listener: TcpListener, secret: Secret, credentials: Arc<Credentials>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = tokio::spawn(timeout(TIMEOUT, answer(stream, secret, credentials.clone())))
            }
            // Such as when the process is out of descriptors.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn answer(mut stream: TcpStream, secret: Secret, credentials: Arc<Credentials>) -> io::Result<()> {
    let mut offered = Secret::default();
    stream.read_exact(&mut offered).await?;
    let answer = if offered.ct_eq(&secret).into() {
        credentials.get().await
    } else {
        Err(format!("{VARIABLE} has the wrong secret"))
    };
    stream.write_all(&serde_json::to_vec(&answer)?).await
}

/// The credentials from the machine outside, if the variables name one.
pub(crate) fn credentials(variables: &Variables) -> Result<Option<Arc<Credentials>>> {
    let Some(text) = variables.get(VARIABLE) else { return Ok(None) };
    let parsed = text.split_once('/').and_then(|(server, secret)| {
        Some((server.parse().ok()?, Secret::try_from(hex::decode(secret).ok()?).ok()?))
    });
    let (server, secret) = parsed.ok_or_else(|| Error::Invalid(format!("{VARIABLE} is malformed")))?;
    Ok(Some(Credentials::new("outside the emulated host", move || async move {
        let answer = timeout(TIMEOUT, ask(server, secret)).await.map_err(|error| error.to_string())?;
        answer.map_err(|error| error.to_string())?
    })))
}

async fn ask(server: SocketAddr, secret: Secret) -> io::Result<std::result::Result<Keys, String>> {
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&secret).await?;
    let mut answer = Vec::new();
    stream.take(MAX_ANSWER).read_to_end(&mut answer).await?;
    Ok(serde_json::from_slice(&answer)?)
}
