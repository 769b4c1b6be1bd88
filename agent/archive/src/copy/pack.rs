//! Writes a file or folder as a tar stream, in bounded memory.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tar::{EntryType, Header};

use super::{KEPT_MODE, ROOT};
use crate::error::at;

const BLOCK: usize = 512;

/// Files up to this size are measured by reading them, since those in /proc and /sys misstate it.
const READ_AHEAD: u64 = 1 << 20;

/// Follows `source` if it is a link, and no link below it. Devices, sockets and pipes inside a
/// folder go to `on_skip`.
pub fn pack(source: &Path, out: &mut impl Write, mut on_skip: impl FnMut(&Path)) -> io::Result<()> {
    let metadata = fs::metadata(source).map_err(|error| at(source, error))?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(at(source, io::Error::other("neither a file nor a folder")));
    }
    let mut pending = vec![(source.to_owned(), Path::new(ROOT).to_owned(), metadata)];
    while let Some((path, name, metadata)) = pending.pop() {
        let mut append = || {
            if metadata.is_file() {
                append_file(out, &path, &name, &metadata)
            } else if metadata.is_symlink() {
                let target = fs::read_link(&path)?;
                append_header(out, EntryType::Symlink, &name, &metadata, 0, target.as_os_str().as_bytes())
            } else if metadata.is_dir() {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    pending.push((entry.path(), name.join(entry.file_name()), entry.metadata()?));
                }
                append_header(out, EntryType::Directory, &name, &metadata, 0, &[])
            } else {
                on_skip(&path);
                Ok(())
            }
        };
        append().map_err(|error| at(&path, error))?;
    }
    out.write_all(&[0; 2 * BLOCK])
}

fn append_file(out: &mut impl Write, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
    let file = File::open(path)?;
    let mut head = Vec::new();
    let read = (&file).take(READ_AHEAD).read_to_end(&mut head)? as u64;
    let size = if read < READ_AHEAD { read } else { metadata.len().max(read) };
    append_header(out, EntryType::Regular, name, metadata, size, &[])?;
    if io::copy(&mut head.chain(file).take(size), out)? < size {
        return Err(io::Error::other("the file shrank while it was read"));
    }
    pad(out, size)
}

/// `tar::Builder` is not used: it tidies link targets, and when dropped after an error it writes
/// zeros that could pass for the rest of a file.
fn append_header(
    out: &mut impl Write,
    kind: EntryType,
    name: &Path,
    metadata: &Metadata,
    size: u64,
    link: &[u8],
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    set_text(out, &mut fields.name, EntryType::GNULongName, name.as_os_str().as_bytes())?;
    set_text(out, &mut fields.linkname, EntryType::GNULongLink, link)?;
    header.set_mode(metadata.mode() & KEPT_MODE);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    write_header(out, header, kind, size)
}

/// Text too long for its field goes ahead in an entry of its own.
fn set_text(out: &mut impl Write, field: &mut [u8], long: EntryType, text: &[u8]) -> io::Result<()> {
    let fits = text.len().min(field.len());
    field[..fits].copy_from_slice(&text[..fits]);
    if fits < text.len() {
        write_header(out, Header::new_gnu(), long, text.len() as u64)?;
        out.write_all(text)?;
        pad(out, text.len() as u64)?;
    }
    Ok(())
}

fn write_header(out: &mut impl Write, mut header: Header, kind: EntryType, size: u64) -> io::Result<()> {
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    out.write_all(header.as_bytes())
}

fn pad(out: &mut impl Write, size: u64) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(size.next_multiple_of(BLOCK as u64) - size), out).map(drop)
}
