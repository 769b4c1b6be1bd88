//! Readers that decompress, and that watch or limit what is read.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek};
use std::path::Path;

use forkling_archive::invalid;

pub const BUFFER: usize = 64 << 10;
/// `xz -9` needs 65 MiB to unpack.
const MAX_XZ_MEMORY: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    /// Media types and file names are wrong too often to be believed.
    pub fn of(head: &[u8]) -> Self {
        match head {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            // The second is a frame to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Self::Bzip2,
            _ => Self::None,
        }
    }
}

/// The first 512 bytes, or all if there are fewer.
pub fn head(stream: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    stream.take(512).read_to_end(&mut head)?;
    Ok(head)
}

pub fn decompress<'a>(mut stream: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let head = head(&mut stream)?;
    let compression = Compression::of(&head);
    let stream = BufReader::with_capacity(BUFFER, Cursor::new(head).chain(stream));
    match compression {
        Compression::None => Ok(Box::new(stream)),
        Compression::Gzip => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(stream))),
        Compression::Zstd => Ok(Box::new(zstd::Decoder::with_buffer(stream)?)),
        Compression::Xz => {
            let decoder =
                liblzma::stream::Stream::new_stream_decoder(MAX_XZ_MEMORY, liblzma::stream::CONCATENATED)?;
            Ok(Box::new(liblzma::bufread::XzDecoder::new_stream(stream, decoder)))
        }
        Compression::Bzip2 => Ok(Box::new(bzip2::bufread::MultiBzDecoder::new(stream))),
    }
}

/// A file's bytes, decompressed if need be.
pub enum Stream {
    Plain { file: BufReader<File>, length: u64 },
    Packed(Box<dyn Read + Send>),
}

impl Stream {
    /// A compressed file may unpack to `limit` bytes.
    pub fn open(path: &Path, limit: u64) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let compression = Compression::of(&head(&file)?);
        file.rewind()?;
        Ok(match compression {
            Compression::None => Self::Plain { length: file.metadata()?.len(), file: BufReader::new(file) },
            _ => Self::Packed(Box::new(limited(decompress(file)?, limit, "the archive"))),
        })
    }

    pub fn skip(&mut self, bytes: u64) -> io::Result<()> {
        let complete = match self {
            Self::Plain { file, length } => {
                bytes <= *length && {
                    file.seek_relative(bytes.cast_signed())?;
                    file.stream_position()? <= *length
                }
            }
            Self::Packed(stream) => io::copy(&mut stream.take(bytes), &mut io::sink())? == bytes,
        };
        if complete { Ok(()) } else { Err(invalid("the tar archive is cut short")) }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain { file, .. } => file.read(buffer),
            Self::Packed(stream) => stream.read(buffer),
        }
    }
}

/// Shows a function all that is read from a stream, and no bytes at its end. The function can make the read fail.
pub struct Watched<R, F: FnMut(&[u8]) -> io::Result<()>>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(stream, watch) = self;
        let length = stream.read(buffer)?;
        if buffer.is_empty() { Ok(0) } else { watch(&buffer[..length]).map(|()| length) }
    }
}

/// Fails, rather than ends, beyond a limit.
pub fn limited(stream: impl Read, limit: u64, what: &'static str) -> impl Read {
    let mut total = 0;
    Watched(stream.take(limit.saturating_add(1)), move |bytes| {
        total += bytes.len() as u64;
        if total > limit { Err(too_large(what, limit)) } else { Ok(()) }
    })
}

pub fn too_large(what: &str, limit: u64) -> io::Error {
    invalid(format!("{what} unpacks to more than the limit of {limit} bytes"))
}
