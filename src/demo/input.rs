//! The demo's table: the user's file, or real data from this machine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct Input {
    pub path: PathBuf,
    pub label: String,
    pub len: u64,
}

impl Input {
    /// Anything that is not a plain file, such as a pipe, is first copied into `scratch`.
    pub fn new(file: Option<&Path>, scratch: &Path) -> Result<Self> {
        let copy = scratch.join("table.csv");
        let Some(file) = file else {
            let table = installed_packages()
                .context("cannot list the packages; name a file: forkling demo FILE.csv")?;
            fs::write(&copy, &table)?;
            let label = "this machine's installed packages".into();
            return Ok(Self { path: copy, label, len: table.len() as u64 });
        };
        let read = || -> std::io::Result<_> {
            let mut opened = File::open(file)?;
            match opened.metadata()? {
                plain if plain.is_file() => Ok((fs::canonicalize(file)?, plain.len())),
                _ => Ok((copy.clone(), std::io::copy(&mut opened, &mut File::create(&copy)?)?)),
            }
        };
        let (path, len) = read().with_context(|| format!("cannot read {}", file.display()))?;
        ensure!(len > 0, "{} is empty", file.display());
        Ok(Self { path, label: file.display().to_string(), len })
    }
}

fn installed_packages() -> Result<Vec<u8>> {
    // Debian's policy allows no comma or quote in any of these.
    let format = "--showformat=${db:Status-Status} ${Package},${Version},${Section},${Installed-Size}\\n";
    let listed = Command::new("dpkg-query").args(["--show", format]).output()?;
    ensure!(listed.status.success(), "dpkg-query ended with {}", listed.status);
    let listed = String::from_utf8(listed.stdout)?;
    let rows = listed.split_inclusive('\n').filter_map(|line| line.strip_prefix("installed "));
    Ok(["package,version,section,installed_kib\n"].into_iter().chain(rows).collect::<String>().into_bytes())
}
