//! Measures, copies and archives the files of either side. Many of them are sparse.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{Advice, FsWord, SeekFrom, fadvise, seek, statfs};
use rustix::io::Errno;

use crate::row::MIB;

const MAX_EXTENT: usize = 1 << 20;
const TMPFS_MAGIC: FsWord = 0x0102_1994;

/// Every plain file under `folder`.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => files.extend(files_in(&entry.path())?),
            kind if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    Ok(files)
}

/// Unlike `drop_caches`, this needs no privilege and leaves the rest of the machine alone.
pub fn drop_page_cache(folder: &Path) -> Result<()> {
    for path in files_in(folder)? {
        let file = File::open(path)?;
        file.sync_all()?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

pub fn bytes_in(folder: &Path) -> Result<u64> {
    files_in(folder)?.iter().map(|path| Ok(path.metadata()?.blocks() * 512)).sum()
}

/// All that the file system of `folder` holds, nameless files included, if it is in RAM.
pub fn mib_in_ram(folder: &Path) -> Result<f64> {
    let found = statfs(folder)?;
    let used_blocks = if found.f_type == TMPFS_MAGIC { found.f_blocks - found.f_bfree } else { 0 };
    Ok(used_blocks as f64 * found.f_bsize as f64 / MIB)
}

/// Calls `visit` with the offset and bytes of each part of the file that is not a hole.
pub fn for_each_extent(file: &File, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> Result<()> {
    let mut buffer = vec![0; MAX_EXTENT];
    let mut offset = 0;
    loop {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        let end = seek(file, SeekFrom::Hole(offset))?;
        while offset < end {
            let len = usize::try_from(end - offset)?.min(MAX_EXTENT);
            file.read_exact_at(&mut buffer[..len], offset)?;
            visit(offset, &buffer[..len])?;
            offset += len as u64;
        }
    }
}

/// Copies a file, with holes for its long runs of zeros, and returns the copy.
pub fn copy_sparse(from: &Path, to: &Path) -> Result<File> {
    let source = File::open(from)?;
    let copy = File::create(to)?;
    copy.set_len(source.metadata()?.len())?;
    let zeros = vec![0; MAX_EXTENT];
    let write = |offset, bytes: &[u8]| {
        if zeros.starts_with(bytes) { Ok(()) } else { copy.write_all_at(bytes, offset) }
    };
    for_each_extent(&source, write)?;
    Ok(copy)
}

/// Writes every plain file under `folder` to a tar archive, and syncs that. The emulated host's shares do not show
/// holes, and the archive keeps them.
pub fn pack(folder: &Path, archive: &File) -> Result<()> {
    let mut tar = tar::Builder::new(BufWriter::with_capacity(MAX_EXTENT, archive));
    for path in files_in(folder)? {
        tar.append_path_with_name(&path, path.strip_prefix(folder)?)?;
    }
    tar.into_inner()?.flush()?;
    Ok(archive.sync_all()?)
}

/// Writes the archive's files into `folder`, in place of any with the same names.
pub fn unpack(archive: &Path, folder: &Path) -> Result<()> {
    Ok(tar::Archive::new(BufReader::with_capacity(MAX_EXTENT, File::open(archive)?)).unpack(folder)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_comes_back_whole_and_its_holes_take_no_room() {
        let scratch = tempfile::tempdir().unwrap();
        let [from, to, archive] = ["from", "to", "archive"].map(|name| scratch.path().join(name));
        fs::create_dir_all(from.join("store")).unwrap();
        fs::write(from.join("store/empty"), "").unwrap();
        let disk = File::create(from.join("disk")).unwrap();
        disk.set_len(32 << 20).unwrap();
        disk.write_all_at(&vec![7; (1 << 20) + 5], 9 << 20).unwrap();

        pack(&from, &File::create(&archive).unwrap()).unwrap();
        assert!(archive.metadata().unwrap().len() < 3 << 20);
        unpack(&archive, &to).unwrap();
        for name in ["disk", "store/empty"] {
            assert!(fs::read(from.join(name)).unwrap() == fs::read(to.join(name)).unwrap(), "{name}");
        }

        File::options().write(true).open(&archive).unwrap().set_len(1 << 19).unwrap();
        assert!(unpack(&archive, &to).is_err(), "an archive that was cut short is refused");
    }
}
