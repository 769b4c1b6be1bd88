//! `volume create`, `set`, `ls`, `cp` and `rm`, and the flag `--mount`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use forkling_engine::{Mount, VolumeInfo, VolumeOptions, format_size, parse_size};
use forkling_server::{Client, FileKind, VolumeFile};

use super::volume_copy;
use crate::guest::remote;
use crate::output::{print, printable, report_all, show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make an empty volume
    Create {
        name: String,
        /// The most that it may hold; only what is written takes room
        #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "10G")]
        size: u64,
    },
    /// Change the most that a volume may hold
    Set {
        name: String,
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        size: u64,
    },
    /// List volumes, or a folder in one
    Ls {
        #[arg(value_name = "VOLUME[:PATH]")]
        folder: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Copy a file or folder into or out of a volume; write the volume's side as VOLUME:PATH
    Cp { source: OsString, destination: OsString },
    /// Delete volumes and their files
    Rm {
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<String>,
        /// Even if a sandbox mounts them
        #[arg(long)]
        force: bool,
    },
}

/// Reads `SOURCE:PATH[:ro|:rw]`. A source that starts with a dot or a slash is a folder.
pub fn parse_mount(text: &str) -> Result<Mount> {
    let (rest, writable) = match text.rsplit_once(':') {
        Some((rest, access @ ("ro" | "rw"))) => (rest, Some(access == "rw")),
        _ => (text, None),
    };
    let parts = rest.rsplit_once(":/").filter(|(source, path)| !source.is_empty() && !path.contains(':'));
    let (source, path) =
        parts.context("write VOLUME:/PATH or /FOLDER:/PATH, and perhaps :ro or :rw after it")?;
    let mut mount = Mount::new(source, format!("/{path}"));
    if source.starts_with('.') {
        let folder = Path::new(source).canonicalize().with_context(|| format!("cannot find {source}"))?;
        mount.source = folder.into_os_string().into_string().ok().context("its path is not UTF-8")?;
    }
    mount.writable = writable;
    Ok(mount)
}

pub fn volume(session: &Session, command: VolumeCommand) -> Result<u8> {
    match command {
        VolumeCommand::Create { name, size } => {
            let mut options = VolumeOptions::default();
            options.name = name;
            options.size_bytes = size;
            print(session.client()?.create_volume(&options)?.name).map(|()| 0)
        }
        VolumeCommand::Set { name, size } => Ok(session.client()?.resize_volume(&name, size).map(|_| 0)?),
        VolumeCommand::Ls { folder: None, json } => {
            show(session.list(Client::volumes)?, json, ["NAME", "USED", "SIZE", "CREATED"], |info| {
                let VolumeInfo { name, used_bytes, size_bytes, created_at, .. } = info;
                [name, format_size(used_bytes), format_size(size_bytes), created_at]
            })
        }
        VolumeCommand::Ls { folder: Some(folder), json } => {
            let (volume, path) = folder.split_once(':').unwrap_or((&folder, "/"));
            show(
                session.client()?.volume_folder(volume, path)?,
                json,
                ["MODE", "OWNER", "SIZE", "MODIFIED", "NAME"],
                |file| {
                    let VolumeFile { name, kind, size, mode, uid, gid, mtime, .. } = file;
                    let name = printable(&name) + if kind == FileKind::Directory { "/" } else { "" };
                    [format!("{mode:04o}"), format!("{uid}:{gid}"), format_size(size), mtime, name]
                },
            )
        }
        VolumeCommand::Cp { source, destination } => match (remote(&source), remote(&destination)) {
            (None, Some((volume, path))) => {
                volume_copy::copy_in(&session.client()?, source.as_ref(), volume, path)
            }
            (Some((volume, path)), None) => {
                volume_copy::copy_out(&session.client()?, volume, path, destination.as_ref())
            }
            _ => bail!(
                "write exactly one of the two paths as VOLUME:PATH, and a local path that has a colon as ./PATH"
            ),
        },
        VolumeCommand::Rm { volumes, force } => {
            let client = session.client()?;
            Ok(report_all(
                volumes.iter().filter_map(|name| Some(client.remove_volume(name, force).err()?.into())),
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_written_as_for_docker() {
        let read = |text| parse_mount(text).ok().map(|mount| (mount.is_writable(), mount.source, mount.path));
        let mount = |writable, source: &str, path: &str| Some((writable, source.to_owned(), path.to_owned()));
        assert_eq!(read("data:/data"), mount(true, "data", "/data"));
        assert_eq!(read("data:/my data:ro"), mount(false, "data", "/my data"));
        assert_eq!(read("/srv/a:b:/in"), mount(false, "/srv/a:b", "/in"));
        assert_eq!(read("/srv:/in:rw"), mount(true, "/srv", "/in"));
        assert_eq!(["data", "data:in", ":/in", "data:/in:readonly"].map(read), [None, None, None, None]);
    }
}
