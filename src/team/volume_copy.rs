//! `volume cp`. As with `cp -r`, what is copied to a folder that exists goes inside it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use forkling_archive::copy;
use forkling_server::{Client, FileKind, VolumeFile};

use crate::output::report_all;

fn left_out(path: impl std::fmt::Debug) -> anyhow::Error {
    anyhow!("{path:?} is left out: it is neither a file nor a folder; copy it through a sandbox")
}

pub fn copy_in(client: &Client, local: &Path, volume: &str, path: &str) -> Result<u8> {
    let is_folder = path.ends_with('/')
        || client.volume_file(volume, path).is_ok_and(|found| found.kind == FileKind::Directory);
    let name = copy::name_of(local.to_str().context("the local path is not UTF-8")?).filter(|_| is_folder);
    let top = local.canonicalize().with_context(|| format!("cannot read {}", local.display()))?;
    let mut waiting = vec![(top, format!("{path}/{}", name.unwrap_or_default()))];
    let mut skipped = Vec::new();
    while let Some((local, path)) = waiting.pop() {
        let cannot_read = || format!("cannot read {}", local.display());
        let found = local.symlink_metadata().with_context(cannot_read)?;
        if found.is_dir() {
            client.make_volume_folder(volume, &path)?;
            for entry in fs::read_dir(&local).with_context(cannot_read)? {
                let entry = entry.with_context(cannot_read)?;
                let name =
                    entry.file_name().into_string().map_err(|name| anyhow!("{name:?} is not UTF-8"))?;
                waiting.push((entry.path(), format!("{path}/{name}")));
            }
        } else if found.is_file() {
            let file = File::open(&local).with_context(cannot_read)?;
            client.write_volume_file(volume, &path, found.permissions().mode() & 0o777, file)?;
        } else {
            skipped.push(left_out(&local));
        }
    }
    Ok(report_all(skipped.into_iter()))
}

pub fn copy_out(client: &Client, volume: &str, path: &str, local: &Path) -> Result<u8> {
    let name = copy::name_of(path).filter(|_| local.is_dir());
    let mut waiting =
        vec![(client.volume_file(volume, path)?, name.map_or(local.to_owned(), |name| local.join(name)))];
    let mut skipped = Vec::new();
    while let Some((VolumeFile { kind, path, mode, .. }, local)) = waiting.pop() {
        let cannot_write = || format!("cannot write {}", local.display());
        match kind {
            FileKind::Directory => {
                fs::create_dir_all(&local).with_context(cannot_write)?;
                for file in client.volume_folder(volume, &path)? {
                    ensure!(
                        copy::name_of(&file.name) == Some(&file.name),
                        "the daemon has sent the name {:?}",
                        file.name
                    );
                    waiting.push((file.clone(), local.join(file.name)));
                }
            }
            FileKind::File => {
                let mut contents = client.read_volume_file(volume, &path)?;
                copy::write_file(&local, Some(mode & 0o777), |file| io::copy(&mut contents, file).map(drop))
                    .with_context(cannot_write)?;
            }
            FileKind::Symlink | FileKind::Unknown => skipped.push(left_out(&path)),
        }
    }
    Ok(report_all(skipped.into_iter()))
}
