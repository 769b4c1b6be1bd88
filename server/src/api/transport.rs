//! Blocking HTTP to the daemon, over hyper.
//!
//! Each request has a connection and a runtime of its own, on the caller's thread. So a command for this machine's
//! daemon starts no thread and loads no TLS roots. No proxy is ever used.

use std::io::{self, Read};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes};
use forkling_engine::{Error, Result};
use futures_util::{TryStreamExt, stream};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Join, ReadBuf, copy_bidirectional_with_sizes, join};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use super::endpoint::Endpoint;

const CHUNK: u64 = 1 << 20;
const BUFFER: usize = 64 << 10;

/// A stream of bytes to the daemon. With TLS, it leads to a thread that encrypts them.
pub type Tunnel = socket2::Socket;

/// What hyper needs of a connection.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Socket for T {}

/// A connection for one request.
pub(super) struct Connection<'a> {
    address: &'a str,
    endpoint: &'a Endpoint,
    runtime: Runtime,
}

/// The body of an answer, as it arrives.
pub(crate) struct Download {
    body: Pin<Box<dyn AsyncRead + Send>>,
    runtime: Runtime,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.block_on(self.body.read(buffer))
    }
}

/// The error for a daemon that cannot be reached or has hung up.
pub(super) fn lost(address: &str, error: impl std::error::Error) -> Error {
    let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
    Error::failed(format!("lost the daemon at {address}: {error}{cause}"))
}

impl<'a> Connection<'a> {
    pub fn to(endpoint: &'a Endpoint) -> Result<Self> {
        let address = &*endpoint.address;
        let runtime = Builder::new_current_thread().enable_all().build();
        Ok(Self { address, endpoint, runtime: runtime.map_err(|error| lost(address, error))? })
    }

    pub fn send(self, request: Request<Body>) -> Result<Download> {
        let response = self.runtime.block_on(self.ask(request))?;
        Ok(self.download(response))
    }

    /// The same, but hangs up once `is_unwanted` gives true.
    pub fn send_until(self, request: Request<Body>, is_unwanted: &dyn Fn() -> bool) -> Result<Download> {
        let watch = async {
            while !is_unwanted() {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        };
        let response = self.runtime.block_on(async {
            tokio::select! {
                response = self.ask(request) => response,
                () = watch => Err(Error::failed("the call was cancelled")),
            }
        })?;
        Ok(self.download(response))
    }

    /// Sends all of `source` as the request's body. An error in reading it calls it `what`.
    pub fn upload(self, request: Request<Body>, what: &str, mut source: impl Read) -> Result<Download> {
        let (chunks, mut unsent) = mpsc::channel::<io::Result<Bytes>>(1);
        let request =
            request.map(|_| Body::from_stream(stream::poll_fn(move |context| unsent.poll_recv(context))));
        let response = {
            let mut answer = pin!(self.ask(request));
            loop {
                // It is read outside the runtime, since it may be a `Download`, which has a runtime of its own.
                let mut chunk = Vec::new();
                let read = source.by_ref().take(CHUNK).read_to_end(&mut chunk);
                if read.map_err(|error| Error::failed(format!("cannot read {what}: {error}")))? == 0 {
                    drop(chunks);
                    break self.runtime.block_on(answer)?;
                }
                let early = self.runtime.block_on(async {
                    tokio::select! {
                        biased;
                        response = &mut answer => Some(response),
                        Ok(()) = chunks.send(Ok(chunk.into())) => None,
                    }
                });
                if let Some(response) = early {
                    break response?;
                }
            }
        };
        Ok(self.download(response))
    }

    /// Returns the socket itself, with nothing read beyond the answer's head.
    pub fn upgrade(self, request: Request<Body>) -> Result<Tunnel> {
        if self.endpoint.tls.is_some() {
            return self.upgrade_through_thread(request);
        }
        self.runtime.block_on(async {
            let (reader, writer) = self.connect()?.into_split();
            let response = self.exchange(join(ByLine(reader), writer), request).await?;
            let upgraded = hyper::upgrade::on(response).await.map_err(|error| lost(self.address, error))?;
            let parts = upgraded.downcast::<TokioIo<Join<ByLine, OwnedWriteHalf>>>();
            let (ByLine(reader), writer) =
                parts.expect("it was given that type").io.into_inner().into_inner();
            let stream = reader.reunite(writer).expect("they are halves of one socket");
            let stream = stream.into_std().and_then(|stream| stream.set_nonblocking(false).map(|()| stream));
            stream.map(Tunnel::from).map_err(|error| lost(self.address, error))
        })
    }

    fn upgrade_through_thread(self, request: Request<Body>) -> Result<Tunnel> {
        let address = self.address;
        let upgrade = async {
            hyper::upgrade::on(self.ask(request).await?).await.map_err(|error| lost(address, error))
        };
        let mut daemon = TokioIo::new(self.runtime.block_on(upgrade)?);
        let runtime = self.runtime;
        let start = || {
            let (theirs, ours) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            let relay = async move {
                let mut caller = tokio::net::UnixStream::from_std(ours)?;
                copy_bidirectional_with_sizes(&mut caller, &mut daemon, BUFFER, BUFFER).await
            };
            std::thread::Builder::new().spawn(move || runtime.block_on(relay)).map(|_| theirs.into())
        };
        start().map_err(|error| lost(address, error))
    }

    async fn ask(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let stream = self.connect()?;
        let Some((connector, name)) = &self.endpoint.tls else { return self.exchange(stream, request).await };
        let refused = |error: io::Error| {
            let is_unknown = error.to_string().contains("UnknownIssuer");
            let advice =
                if is_unknown { "; set FORKLING_CA_FILE to its authority's certificate" } else { "" };
            Error::failed(format!("cannot set up TLS with the daemon at {}: {error}{advice}", self.address))
        };
        self.exchange(connector.connect(name.clone(), stream).await.map_err(refused)?, request).await
    }

    fn connect(&self) -> Result<tokio::net::TcpStream> {
        let connect = || {
            let stream = TcpStream::connect(self.address)?;
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            tokio::net::TcpStream::from_std(stream)
        };
        connect().map_err(|error| lost(self.address, error))
    }

    /// An answer that is an error becomes the error that it describes.
    async fn exchange(&self, stream: impl Socket, request: Request<Body>) -> Result<Response<Incoming>> {
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(|error| lost(self.address, error))?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await.map_err(|error| lost(self.address, error))?;
        let code = response.status().as_u16();
        if code < 300 {
            return Ok(response);
        }
        let body = axum::body::to_bytes(Body::new(response.into_body()), usize::MAX).await;
        let body = body.map_err(|error| lost(self.address, error))?;
        let as_text =
            |_| Error::failed(format!("the daemon answered {code}: {}", String::from_utf8_lossy(&body)));
        Err(serde_json::from_slice(&body).unwrap_or_else(as_text))
    }

    fn download(self, response: Response<Incoming>) -> Download {
        let chunks = Body::new(response.into_body()).into_data_stream().map_err(io::Error::other);
        Download { body: Box::pin(StreamReader::new(chunks)), runtime: self.runtime }
    }
}

/// Reads no further than the end of a line. A guest's first bytes can arrive together with the head of an upgrade,
/// and hyper would take them off the socket.
struct ByLine(OwnedReadHalf);

impl AsyncRead for ByLine {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let space = buffer.initialize_unfilled();
        let arrived = ready!(self.0.poll_peek(context, &mut ReadBuf::new(space)))?;
        let len = space[..arrived].iter().position(|byte| *byte == b'\n').map_or(arrived, |end| end + 1);
        let read = if len == 0 { 0 } else { self.0.try_read(&mut space[..len])? };
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use forkling_engine::ErrorKind;

    use super::*;

    /// The address of a server that answers one request with these bytes, in one write, and hangs up.
    fn server(answer: impl Into<String>) -> Endpoint {
        let answer = answer.into();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            (&stream).write_all(answer.as_bytes()).unwrap();
        });
        Endpoint::local(&format!("http://{address}"))
    }

    #[test]
    fn bytes_that_come_with_an_upgrade_stay_on_the_socket() {
        let address = server("HTTP/1.1 101 Switching Protocols\r\nupgrade: forkling\r\n\r\nearly\nbytes");
        let stream = Connection::to(&address).unwrap().upgrade(Request::default()).unwrap();
        assert_eq!(io::read_to_string(stream).unwrap(), "early\nbytes");
    }

    #[test]
    fn a_refused_upgrade_gives_the_daemons_error() {
        let body = r#"{"code":404,"kind":"not_found","message":"gone"}"#;
        let address =
            server(format!("HTTP/1.1 404 Not Found\r\ncontent-length: {}\r\n\r\n{body}", body.len()));
        let error = Connection::to(&address).unwrap().upgrade(Request::default()).unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::NotFound, "gone"));
    }

    #[test]
    fn an_answer_that_is_cut_short_is_an_error() {
        let address = server("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n");
        let download = Connection::to(&address).unwrap().send(Request::default()).unwrap();
        assert!(io::read_to_string(download).is_err());
        let error = Connection::to(&server("")).unwrap().send(Request::default()).err().unwrap();
        assert!(error.to_string().starts_with("lost the daemon"), "{error}");
    }
}
