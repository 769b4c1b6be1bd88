//! Packs a folder of sparse files into one file without holes, since the emulated host's shares do not show holes.
//!
//! Each file is its path's length, its path, its own length, and its extents. An extent is a length, an offset and
//! that many bytes, and a length of zero ends the list. Numbers are 64 bits, little-endian.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const MAX_EXTENT: usize = 1 << 20;

/// Calls `visit` with the offset and bytes of each extent that is not all zeros.
fn for_each_extent(file: &File, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
    let zeros = vec![0; MAX_EXTENT];
    let mut buffer = zeros.clone();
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
            if buffer[..len] != zeros[..len] {
                visit(offset, &buffer[..len])?;
            }
            offset += len as u64;
        }
    }
}

/// Copies a file, with holes for its long runs of zeros, and returns the copy.
pub fn copy_sparse(from: &Path, to: &Path) -> Result<File> {
    let source = File::open(from)?;
    let copy = File::create(to)?;
    copy.set_len(source.metadata()?.len())?;
    for_each_extent(&source, |offset, bytes| Ok(copy.write_all_at(bytes, offset)?))?;
    Ok(copy)
}

/// Writes every plain file under `folder` to `archive`, and syncs that.
pub fn pack(folder: &Path, archive: &File) -> Result<()> {
    let mut output = BufWriter::new(archive);
    pack_folder(folder, Path::new(""), &mut output)?;
    output.flush()?;
    Ok(archive.sync_all()?)
}

fn pack_folder(root: &Path, folder: &Path, output: &mut impl Write) -> Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let name = folder.join(entry.file_name());
        let about = entry.metadata()?;
        if about.is_dir() {
            pack_folder(root, &name, output)?;
        } else if about.is_file() {
            let name = name.as_os_str().as_bytes();
            output.write_all(&(name.len() as u64).to_le_bytes())?;
            output.write_all(name)?;
            output.write_all(&about.len().to_le_bytes())?;
            for_each_extent(&File::open(entry.path())?, |offset, bytes| {
                output.write_all(&(bytes.len() as u64).to_le_bytes())?;
                output.write_all(&offset.to_le_bytes())?;
                Ok(output.write_all(bytes)?)
            })?;
            output.write_all(&0_u64.to_le_bytes())?;
        }
    }
    Ok(())
}

/// Writes the archive's files into `folder`, in place of any with the same names.
pub fn unpack(archive: &Path, folder: &Path) -> Result<()> {
    let mut input = File::open(archive)?;
    let mut buffer = vec![0; MAX_EXTENT];
    loop {
        let name_len = match read_number(&mut input) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            number => number?,
        };
        let name = Path::new(OsStr::from_bytes(read_bytes(&mut input, name_len, &mut buffer)?));
        ensure!(name.components().all(|part| matches!(part, Component::Normal(_))), "it is damaged");
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let file = File::create(&path)?;
        file.set_len(read_number(&mut input)?)?;
        while let len @ 1.. = read_number(&mut input)? {
            let offset = read_number(&mut input)?;
            file.write_all_at(read_bytes(&mut input, len, &mut buffer)?, offset)?;
        }
    }
}

fn read_number(input: &mut File) -> std::io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

fn read_bytes<'a>(input: &mut File, len: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    let bytes = buffer.get_mut(..usize::try_from(len)?).context("it is damaged")?;
    input.read_exact(bytes)?;
    Ok(bytes)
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
        disk.write_all_at(&vec![7; MAX_EXTENT + 5], 9 << 20).unwrap();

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
