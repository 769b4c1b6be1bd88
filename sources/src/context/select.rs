//! From a context's tar to the tar of what one COPY or ADD takes.

use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use forkling_archive::layer::{Chosen, Item, Kind, Reader};
use sha2::{Digest as _, Sha256};

use crate::archive::{Archive, Cursor, Member};
use crate::digest::{Digest, hashed};
use crate::dockerfile::Copy;
use crate::stream::{BUFFER, decompress, head, limited, too_large};

pub fn select(context: &Path, copy: &Copy, limit: u64, out: impl Write) -> io::Result<Digest> {
    let archive = Archive::open(context, limit, |_| false)?;
    let chosen = Chosen::new(&archive, &copy.choice()).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            io::Error::new(io::ErrorKind::InvalidInput, format!("{error}, or .dockerignore leaves it out"))
        }
        _ => error,
    })?;
    let mut cursor = Cursor::new(&archive)?;
    let tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, out));
    let mut selection = Selection { tar, hasher: Sha256::new(), bytes: 0, limit };
    let folder = Item::new("", Kind::Folder);
    if chosen.needs_folder(copy.inline.len()) {
        selection.add(folder.clone(), io::empty())?;
    }
    for source in &chosen.found {
        let Some(top) = archive.get(&source.path) else { continue };
        let name = chosen.name_of(source, top.item.kind == Kind::Folder);
        if chosen.excludes(&name) {
            continue;
        }
        if copy.unpack.unwrap_or(copy.is_add) && is_tar(&mut cursor, top)? {
            selection.add(folder.clone(), io::empty())?;
            let added = selection.add_tar(cursor.contents(top)?);
            let path = source.path.display();
            added.map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))?;
        } else if top.item.kind == Kind::Folder {
            let own = if copy.parents { owned_by_root(top, name.clone()) } else { folder.clone() };
            selection.add(own, io::empty())?;
            let mut members: Vec<_> = archive.under(&source.path).skip(1).collect();
            members.sort_by_key(|member| member.offset);
            for member in members {
                let name =
                    name.join(member.item.path.strip_prefix(&source.path).unwrap_or(&member.item.path));
                if !chosen.excludes(&name) {
                    selection.add(owned_by_root(member, name), cursor.contents(member)?)?;
                }
            }
        } else {
            selection.add(owned_by_root(top, name), cursor.contents(top)?)?;
        }
    }
    for file in &copy.inline {
        let item = Item::new(&file.name, Kind::File { bytes: file.contents.len() as u64 });
        selection.add(item, file.contents.as_bytes())?;
    }
    selection.tar.into_inner()?.flush()?;
    Ok(Digest::finish(selection.hasher))
}

fn owned_by_root(member: &Member, path: PathBuf) -> Item {
    let Item { kind, mode, modified, .. } = member.item.clone();
    Item { mode, modified, ..Item::new(path, kind) }
}

/// As in Docker, the contents decide and not the name.
fn is_tar(cursor: &mut Cursor, member: &Member) -> io::Result<bool> {
    let block = decompress(cursor.contents(member)?).and_then(head);
    Ok(block.is_ok_and(|block| Reader::<io::Empty>::is_header(&block)))
}

struct Selection<W: Write> {
    tar: tar::Builder<W>,
    hasher: Sha256,
    bytes: u64,
    limit: u64,
}

impl<W: Write> Selection<W> {
    fn add(&mut self, item: Item, contents: impl Read) -> io::Result<()> {
        let size = if let Kind::File { bytes } = item.kind { bytes } else { 0 };
        self.bytes = self.bytes.saturating_add(size).saturating_add(512);
        if self.bytes > self.limit {
            return Err(too_large("what is copied", self.limit));
        }
        let mut hasher = Sha256::new();
        item.write(&mut self.tar, hashed(contents, &mut hasher))?;
        // The digest takes each item as a file that has no time and holds the digest of its contents.
        let hex = Digest::finish(hasher).hex();
        let kind = if size > 0 { Kind::File { bytes: hex.len() as u64 } } else { item.kind };
        Item { kind, modified: (0, 0), ..item }
            .write(&mut tar::Builder::new(&mut self.hasher), hex.as_bytes())
    }

    /// Unlike the context's own files, these keep their owners and attributes.
    fn add_tar(&mut self, packed: impl Read + Send) -> io::Result<()> {
        let mut tar = Reader::new(limited(decompress(packed)?, self.limit, "the archive"));
        while let Some(item) = tar.next_item()? {
            self.add(item, &mut tar)?;
        }
        Ok(())
    }
}
