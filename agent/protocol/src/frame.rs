//! Frames: one byte of kind, a 32-bit little-endian length, then the payload. Nothing here does I/O.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Error;
pub use crate::error::MAX_PAYLOAD;

/// The bytes before a frame's payload.
pub const HEADER_LEN: usize = 5;

/// The limit on a message's values and keys. serde holds a tagged message as a tree first, at up to 144 bytes
/// for each, so the limit on its length alone would let one message take hundreds of megabytes.
pub const MAX_ELEMENTS: usize = 1 << 16;

/// The size into which senders cut bulk bytes.
pub const CHUNK: usize = 64 << 10;

/// What a frame carries. Receivers skip the kinds they do not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub u8);

impl Kind {
    /// One JSON message.
    pub const MESSAGE: Self = Self(0);
    /// Standard output, or all that a terminal shows.
    pub const STDOUT: Self = Self(1);
    /// Standard error.
    pub const STDERR: Self = Self(2);
    /// Standard input, or the bytes of a file or an archive.
    pub const DATA: Self = Self(3);
    /// Follows the last `DATA`, so that a lost connection is never taken for the end of a file.
    pub const END: Self = Self(4);
}

/// One unit on the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What it carries.
    pub kind: Kind,
    /// Its bytes, without the header.
    pub payload: Vec<u8>,
}

impl Frame {
    /// Parses the payload of a [`Kind::MESSAGE`] frame.
    pub fn message<T: DeserializeOwned>(&self) -> Result<T, Error> {
        if self.payload.len() > MAX_ELEMENTS && count_elements(&self.payload) > MAX_ELEMENTS {
            return Err(Error::Malformed(format!("it has more than {MAX_ELEMENTS} elements")));
        }
        // The parser's error may quote the whole input.
        serde_json::from_slice(&self.payload)
            .map_err(|error| Error::Malformed(format!("{:.200}", error.to_string())))
    }
}

/// Every value or key but the outermost follows one of four marks, outside any string.
fn count_elements(json: &[u8]) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' | b',' | b':' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// Returns a frame's kind and the length of its payload.
pub fn decode_header([kind, length @ ..]: [u8; HEADER_LEN]) -> Result<(Kind, usize), Error> {
    match u32::from_le_bytes(length) as usize {
        length @ ..=MAX_PAYLOAD => Ok((Kind(kind), length)),
        length => Err(Error::TooLarge(length)),
    }
}

/// Returns the first frame in `buffer` and the bytes it took up, or `None` if more are needed.
pub fn decode(buffer: &[u8]) -> Result<Option<(Frame, usize)>, Error> {
    let Some((header, rest)) = buffer.split_first_chunk() else { return Ok(None) };
    let (kind, length) = decode_header(*header)?;
    Ok(rest.get(..length).map(|payload| (Frame { kind, payload: payload.to_vec() }, HEADER_LEN + length)))
}

/// Returns a whole frame, so that it can leave in one write and one packet.
pub fn encode(kind: Kind, payload: &[u8]) -> Result<Vec<u8>, Error> {
    let length = u32::try_from(payload.len()).ok().filter(|_| payload.len() <= MAX_PAYLOAD);
    let length = length.ok_or(Error::TooLarge(payload.len()))?;
    Ok([&[kind.0][..], &length.to_le_bytes(), payload].concat())
}

/// Returns a whole frame with `message` as JSON.
pub fn encode_message(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let json = serde_json::to_vec(message).map_err(|error| Error::Malformed(error.to_string()))?;
    encode(Kind::MESSAGE, &json)
}
