//! Reads a tar item by item. The `tar` crate's own reader takes in names of any length, and cannot
//! read an attribute that holds a newline byte, as file capabilities often do.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use tar::{EntryType, Header};

use super::item::XATTR_PREFIX;
use super::{Item, Kind};
use crate::error::invalid;

const BLOCK: u64 = 512;
/// For all the long names and attributes of one item.
const MAX_EXTENSIONS: u64 = 1 << 20;
const MAX_PATH: usize = 4096;
const DAMAGED: &str = "this is not a tar archive, or it is damaged";
const CUT_SHORT: &str = "the tar archive is cut short";

type Extensions = BTreeMap<String, Vec<u8>>;

/// Reading from it gives the contents of the latest item.
pub struct Reader<R> {
    stream: R,
    skip: fn(&mut R, u64) -> io::Result<()>,
    position: u64,
    unread: u64,
}

impl<R: Read> Reader<R> {
    /// Reads a tar from its start.
    pub fn new(stream: R) -> Self {
        Self::skipping(stream, |stream, bytes| match io::copy(&mut stream.take(bytes), &mut io::sink())? {
            skipped if skipped == bytes => Ok(()),
            _ => Err(invalid(CUT_SHORT)),
        })
    }

    /// For a stream that has a quicker way to pass over bytes than reading them.
    pub fn skipping(stream: R, skip: fn(&mut R, u64) -> io::Result<()>) -> Self {
        Self { stream, skip, position: 0, unread: 0 }
    }

    /// How many bytes of the stream lie before the next one to be read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next entry, or `None` at the archive's end.
    pub fn next_item(&mut self) -> io::Result<Option<Item>> {
        let mut extensions = Extensions::new();
        let mut allowance = MAX_EXTENSIONS;
        while let Some(header) = self.header()? {
            let kind = header.entry_type();
            if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K' | b'V') {
                let item = describe(&header, extensions)?;
                self.unread = if let Kind::File { bytes } = item.kind { bytes } else { 0 };
                return Ok(Some(item));
            }
            self.unread = header.entry_size()?;
            allowance = (allowance.checked_sub(self.unread))
                .ok_or_else(|| invalid("an entry of the tar has over 1 MiB of names and attributes"))?;
            let mut bytes = Vec::new();
            self.read_to_end(&mut bytes)?;
            let name = || bytes.split(|&byte| byte == 0).next().unwrap_or_default().to_vec();
            match kind {
                EntryType::GNULongName => _ = extensions.insert("path".into(), name()),
                EntryType::GNULongLink => _ = extensions.insert("linkpath".into(), name()),
                EntryType::XHeader => parse_records(&bytes, &mut extensions).ok_or_else(damaged)?,
                _ => {}
            }
        }
        Ok(None)
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        let end = self.position.checked_add(self.unread).ok_or_else(damaged)?;
        let start = end.checked_next_multiple_of(BLOCK).ok_or_else(damaged)?;
        (self.skip)(&mut self.stream, start - self.position)?;
        let mut block = Vec::with_capacity(512);
        self.stream.by_ref().take(BLOCK).read_to_end(&mut block)?;
        self.position = start + block.len() as u64;
        self.unread = 0;
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        ensure!(Self::is_header(&block), "{DAMAGED}");
        Ok(Some(Header::from_byte_slice(&block).clone()))
    }

    /// Whether a tar with any items could start with these 512 bytes.
    pub fn is_header(block: &[u8]) -> bool {
        block.len() as u64 == BLOCK && {
            let header = Header::from_byte_slice(block);
            let mut expected = header.clone();
            expected.set_cksum();
            header.cksum().is_ok_and(|sum| expected.cksum().ok() == Some(sum))
        }
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.by_ref().take(self.unread).read(buffer)?;
        let is_cut = length == 0 && self.unread > 0 && !buffer.is_empty();
        ensure!(!is_cut, "{CUT_SHORT}");
        self.position += length as u64;
        self.unread -= length as u64;
        Ok(length)
    }
}

fn describe(header: &Header, mut extensions: Extensions) -> io::Result<Item> {
    let name = extensions.remove("path").unwrap_or_else(|| header.path_bytes().into());
    let target = extensions.remove("linkpath").or_else(|| header.link_name_bytes().map(Vec::from));
    let target = target.unwrap_or_default();
    let path = tidy(&name)?;
    let unsupported = |what: &str| invalid(format!("{path:?} in the tar is {what}, which is not supported"));
    if header.entry_type().is_gnu_sparse() || extensions.keys().any(|key| key.starts_with("GNU.sparse.")) {
        return Err(unsupported("stored as a sparse file (tar --sparse)"));
    }
    let number = |key: &str, otherwise: io::Result<u64>| match extensions.get(key) {
        Some(digits) => parse(digits).ok_or_else(damaged),
        None => otherwise,
    };
    // Some writers leave these fields blank. To the kernel the largest id means "no change".
    let id = |key, field: io::Result<u64>| {
        let id = u32::try_from(number(key, field.or(Ok(0)))?).ok().filter(|&id| id != u32::MAX);
        id.ok_or_else(|| unsupported("owned by an id beyond 32 bits"))
    };
    let size = || number("size", header.entry_size());
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Folder,
        EntryType::Regular if name.ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => Kind::File { bytes: size()? },
        EntryType::Symlink if target.len() < MAX_PATH => Kind::Symlink(OsStr::from_bytes(&target).into()),
        EntryType::Link => Kind::HardLink(tidy(&target)?),
        EntryType::Fifo => Kind::Pipe,
        kind @ (EntryType::Char | EntryType::Block) => Kind::Device {
            block: kind == EntryType::Block,
            major: header.device_major()?.unwrap_or(0),
            minor: header.device_minor()?.unwrap_or(0),
        },
        _ => return Err(unsupported("of a kind")),
    };
    let owner = (id("uid", header.uid())?, id("gid", header.gid())?);
    let modified = extensions.get("mtime").and_then(|text| parse_time(text));
    let modified = modified.unwrap_or((header.mtime().unwrap_or(0).cast_signed(), 0));
    let xattr = |(key, value): (String, _)| Some((key.strip_prefix(XATTR_PREFIX)?.to_owned(), value));
    let xattrs = extensions.into_iter().filter_map(xattr).collect();
    Ok(Item { path, kind, mode: header.mode()? & 0o7777, owner, modified, xattrs })
}

fn tidy(name: &[u8]) -> io::Result<PathBuf> {
    ensure!(name.len() < MAX_PATH, "a name in the tar is over {MAX_PATH} bytes long");
    let name = Path::new(OsStr::from_bytes(name));
    let climbs = name.components().any(|part| part == Component::ParentDir);
    ensure!(!climbs, "{name:?} in the tar climbs out of its folder with `..`");
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// Each record is `LENGTH KEY=VALUE\n`, and the length covers all of it.
fn parse_records(mut bytes: &[u8], extensions: &mut Extensions) -> Option<()> {
    while !bytes.is_empty() {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = bytes.split_at_checked(parse(&bytes[..space])?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        extensions.insert(String::from_utf8_lossy(&pair[..equals]).into(), pair[equals + 1..].to_vec());
        bytes = rest;
    }
    Some(())
}

fn parse_time(text: &[u8]) -> Option<(i64, u32)> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}

fn parse<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn damaged() -> io::Error {
    invalid(DAMAGED)
}
