//! The demo's table: the user's file, or real data from this machine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const PACKAGE_LIST: &str = "/var/lib/dpkg/status";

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
            let advice = format!("cannot read {PACKAGE_LIST}; name a file: forkling demo FILE.csv");
            let table = packages_as_csv(&fs::read_to_string(PACKAGE_LIST).context(advice)?);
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

fn packages_as_csv(list: &str) -> String {
    let mut table = "package,version,section,installed_kib\n".to_owned();
    for package in list.split("\n\n").filter(|package| package.contains("ok installed")) {
        let field = |name: &str| package.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        // Debian's policy allows no comma or quote in any of these.
        table += &["Package: ", "Version: ", "Section: ", "Installed-Size: "].map(field).join(",");
        table.push('\n');
    }
    table
}
