//! Writes an initramfs, in the `newc` format of `Documentation/driver-api/early-userspace/buffer-format.rst`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const CHARACTER_DEVICE: u32 = 0o020_600;

/// The folder with the modules of a kernel that needs some to boot.
pub fn modules_of(kernel: &Path) -> PathBuf {
    kernel.with_added_extension("modules")
}

/// An archive that already holds `/dev/console`, which the kernel opens for the first process.
pub struct Initramfs {
    bytes: Vec<u8>,
    folders: BTreeSet<String>,
}

impl Default for Initramfs {
    fn default() -> Self {
        let mut archive = Self { bytes: Vec::new(), folders: BTreeSet::new() };
        archive.entry("dev/console", CHARACTER_DEVICE, [5, 1], &[]);
        archive
    }
}

impl Initramfs {
    /// Adds an executable file and the folders above it.
    pub fn add(&mut self, path: &str, contents: &[u8]) {
        self.entry(path.trim_start_matches('/'), PROGRAM, [0, 0], contents);
    }

    /// Adds the modules of `kernel`, if it has any, for the first process to load.
    pub fn add_modules_of(&mut self, kernel: &Path) -> io::Result<()> {
        let folder = modules_of(kernel);
        if folder.exists() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                self.add(&format!("modules/{}", entry.file_name().display()), &fs::read(entry.path())?);
            }
        }
        Ok(())
    }

    /// Ends the archive, and returns its bytes, uncompressed.
    pub fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, [0, 0], &[]);
        self.bytes
    }

    fn entry(&mut self, path: &str, mode: u32, [major, minor]: [usize; 2], contents: &[u8]) {
        if let Some((folder, _)) = path.rsplit_once('/')
            && self.folders.insert(folder.to_owned())
        {
            self.entry(folder, FOLDER, [0, 0], &[]);
        }
        // Inode, mode, owner, group, links, time, size, the file's device, the device it is, name, checksum.
        let fields = [0, mode as usize, 0, 0, 1, 0, contents.len(), 0, 0, major, minor, path.len() + 1, 0];
        let header = fields.iter().fold("070701".to_owned(), |header, field| format!("{header}{field:08x}"));
        for part in [format!("{header}{path}\0").as_bytes(), contents] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
