//! One operation of the agent's protocol, without blocking.

use forkling_protocol::client::understand;
use forkling_protocol::frame::{self, Frame, HEADER_LEN, Kind};
use forkling_protocol::{Call, Error, Reply, Request, VERSION};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::target::Target;
use crate::http::problem::{Problem, Result};

pub(crate) struct Conversation {
    pub target: Target,
    stream: UnixStream,
    /// What has arrived of the next frame.
    received: Vec<u8>,
}

impl Conversation {
    /// Sends a request to the agent of a sandbox that runs.
    pub async fn open(target: &Target, request: Request) -> Result<Self> {
        let stream = target.connect().await?;
        let mut conversation = Self { target: target.clone(), stream, received: Vec::new() };
        let call =
            serde_json::to_vec(&Call { version: VERSION, request }).expect("plain data always encodes");
        conversation.send(Kind::MESSAGE, &call).await?;
        Ok(conversation)
    }

    /// Sends a request, and gives its first reply.
    pub async fn ask(target: &Target, request: Request) -> Result<Reply> {
        Self::open(target, request).await?.reply().await
    }

    /// Nothing is lost if the future is dropped, and nothing is read beyond the frame.
    pub async fn frame(&mut self) -> Result<Frame> {
        loop {
            if let Some((frame, _)) = frame::decode(&self.received)? {
                self.received.clear();
                return Ok(frame);
            }
            let header = self.received.first_chunk().copied();
            let payload = header.map(frame::decode_header).transpose()?.map_or(0, |(_, len)| len);
            let missing = HEADER_LEN + payload - self.received.len();
            self.received.reserve(missing);
            let read = (&mut self.stream).take(missing as u64).read_buf(&mut self.received).await;
            if !read.is_ok_and(|len| len > 0) {
                return Err(self.target.why_cut().await);
            }
        }
    }

    /// The next known reply, passing over any output. `Failed` becomes an error.
    pub async fn reply(&mut self) -> Result<Reply> {
        loop {
            if let Some(reply) = reply_in(&self.frame().await?)? {
                return Ok(reply);
            }
        }
    }

    pub async fn done(&mut self) -> Result<()> {
        if self.reply().await? == Reply::Done { Ok(()) } else { Err(unexpected()) }
    }

    pub async fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        match self.stream.write_all(&frame::encode(kind, payload)?).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.target.why_cut().await),
        }
    }

    /// For a small last frame, from where nothing can wait. It is lost if the connection has no room.
    pub fn send_if_possible(&self, kind: Kind, payload: &[u8]) {
        if let Ok(frame) = frame::encode(kind, payload) {
            let _ = self.stream.try_write(&frame);
        }
    }

    pub fn into_stream(self) -> UnixStream {
        self.stream
    }
}

/// The known reply that a frame holds, if any. `Failed` becomes an error.
pub(crate) fn reply_in(frame: &Frame) -> Result<Option<Reply>> {
    Ok(understand(frame, &mut |_| {})?)
}

pub(crate) fn unexpected() -> Problem {
    Error::Unexpected.into()
}
