//! Loads the drivers that a distribution's kernel has as modules.

use std::fs::{self, File};
use std::io;

const FOLDER: &str = "/modules";

/// Loads the initramfs's modules, if it has any, in the order of their names, and frees their files.
pub fn load_modules() -> io::Result<()> {
    if !fs::exists(FOLDER)? {
        return Ok(());
    }
    let mut modules = fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        rustix::system::finit_module(File::open(&path)?, c"", 0)
            .map_err(|error| io::Error::other(format!("cannot load {}: {error}", path.display())))?;
    }
    fs::remove_dir_all(FOLDER)
}
