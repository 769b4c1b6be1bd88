//! What an installation has beside the program: completion scripts, man pages and the kernel.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::arguments::Command;
use crate::output::print;
use crate::prerequisites;
use crate::session::Session;

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "forkling", &mut script);
    print(String::from_utf8(script)?.trim_end()).map(|()| 0)
}

/// Writes a page for each command into `man_pages`, and the kernel, which is built if need be, into `library`.
pub fn write_files(session: &Session, man_pages: &Path, library: &Path) -> Result<u8> {
    clap_mangen::generate_to(Command::command(), man_pages)
        .with_context(|| format!("cannot write to {}", man_pages.display()))?;
    prerequisites::ensure_kernel(&session.cache)?;
    forkling_guest_kernel::put_in_package(session.cache.path(), library)?;
    Ok(0)
}
