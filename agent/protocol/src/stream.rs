//! Frames over a blocking byte stream, for both sides.

use std::io::{self, Read, Write};

use serde::Serialize;

use crate::error::Error;
use crate::frame::{self, CHUNK, Frame, HEADER_LEN, Kind};
use crate::message::Reply;

/// Waits for the next frame, and reads nothing beyond it.
pub fn read_frame(stream: &mut impl Read) -> Result<Frame, Error> {
    let mut header = [0; HEADER_LEN];
    stream.read_exact(&mut header)?;
    let (kind, length) = frame::decode_header(header)?;
    let mut payload = vec![0; length];
    stream.read_exact(&mut payload)?;
    Ok(Frame { kind, payload })
}

/// Sends one frame in one write.
pub fn write_frame(stream: &mut impl Write, kind: Kind, payload: &[u8]) -> Result<(), Error> {
    stream.write_all(&frame::encode(kind, payload)?)?;
    Ok(stream.flush()?)
}

/// Sends one JSON message in one write.
pub fn write_message(stream: &mut impl Write, message: &impl Serialize) -> Result<(), Error> {
    stream.write_all(&frame::encode_message(message)?)?;
    Ok(stream.flush()?)
}

/// Gathers bytes into `DATA` frames. Unless it is finished, the receiver sees a failed transfer.
pub struct DataWriter<W> {
    stream: W,
    pending: Vec<u8>,
}

impl<W: Write> DataWriter<W> {
    /// Begins the data on `stream`.
    pub fn new(stream: W) -> Self {
        Self { stream, pending: Vec::new() }
    }

    /// Sends the rest, and `END`.
    pub fn finish(mut self) -> Result<(), Error> {
        self.send()?;
        write_frame(&mut self.stream, Kind::END, &[])
    }

    fn send(&mut self) -> Result<(), Error> {
        if !self.pending.is_empty() {
            write_frame(&mut self.stream, Kind::DATA, &self.pending)?;
            self.pending.clear();
        }
        Ok(())
    }
}

impl<W: Write> Write for DataWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == CHUNK {
            self.flush()?;
        }
        let taken = bytes.len().min(CHUNK - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send().map_err(io::Error::other)
    }
}

/// The bytes of `DATA` frames up to `END`. Its I/O errors wrap an [`Error`].
pub struct DataReader<R, F> {
    stream: R,
    on_reply: F,
    current: io::Cursor<Vec<u8>>,
    ended: bool,
}

impl<R: Read, F: FnMut(Reply)> DataReader<R, F> {
    /// `on_reply` gets the messages between the data, except for a failure, which ends the stream.
    pub fn new(stream: R, on_reply: F) -> Self {
        Self { stream, on_reply, current: io::Cursor::default(), ended: false }
    }

    fn advance(&mut self) -> Result<(), Error> {
        let frame = read_frame(&mut self.stream)?;
        match frame.kind {
            Kind::DATA => self.current = io::Cursor::new(frame.payload),
            Kind::END => self.ended = true,
            Kind::MESSAGE => match frame.message()? {
                Reply::Failed(failure) => return Err(failure.into()),
                reply => (self.on_reply)(reply),
            },
            _ => {}
        }
        Ok(())
    }
}

impl<R: Read, F: FnMut(Reply)> Read for DataReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.current.read(buffer)?;
            if length > 0 || self.ended || buffer.is_empty() {
                return Ok(length);
            }
            self.advance().map_err(io::Error::other)?;
        }
    }
}
