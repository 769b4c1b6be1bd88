//! Keeps the consoles of guests that failed before any sandbox had them, which `logs` therefore cannot show.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::util::rfc3339;

const MAX_FILES: usize = 32;
const MAX_BYTES: usize = 64 * 1024;

/// A folder with one file for each of the latest failures.
pub(crate) struct FailedConsoles {
    folder: PathBuf,
    /// Tells apart the files of one millisecond. Held while the folder changes.
    count: Mutex<u64>,
}

impl FailedConsoles {
    /// The folder is created with its first file.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, count: Mutex::new(0) }
    }

    /// Writes the end of `console` to a new file, and returns its path.
    pub fn keep(&self, console: &[u8]) -> io::Result<PathBuf> {
        let mut count = self.count.lock();
        *count += 1;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        self.make_room()?;
        let path = self.folder.join(format!("{}-{:06}.log", rfc3339(SystemTime::now()), *count));
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let text = printable(console);
        let start = text.ceil_char_boundary(text.len().saturating_sub(MAX_BYTES));
        file.write_all(&text.as_bytes()[start..])?;
        // On the emulated host, only this makes it visible outside.
        file.sync_all()?;
        Ok(path)
    }

    /// Removes the oldest files until one more fits.
    fn make_room(&self) -> io::Result<()> {
        let entries = fs::read_dir(&self.folder)?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension() == Some("log".as_ref()));
        paths.sort();
        let surplus = paths.len().saturating_sub(MAX_FILES - 1);
        paths[..surplus].iter().try_for_each(fs::remove_file)
    }
}

/// The file will be printed on a terminal, which a guest must not be able to control.
fn printable(console: &[u8]) -> String {
    let is_escaped = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    let mut text = String::new();
    for character in String::from_utf8_lossy(console).replace("\r\n", "\n").chars() {
        if is_escaped(character) {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_consoles_stay_and_each_is_short_and_printable() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("consoles");
        let consoles = FailedConsoles::new(folder.clone());
        let paths = Vec::from_iter((0..MAX_FILES + 3).map(|_| consoles.keep(b"a\x1b[2J\r\n").unwrap()));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), MAX_FILES);
        for path in &paths[3..] {
            assert_eq!(fs::read_to_string(path).unwrap(), "a\\u{1b}[2J\n");
        }

        let flood = [&[0xff; MAX_BYTES][..], b"the end"].concat();
        let kept = fs::read_to_string(consoles.keep(&flood).unwrap()).unwrap();
        assert!(kept.len() <= MAX_BYTES && kept.ends_with("the end"));
    }
}
