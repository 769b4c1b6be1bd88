//! `RUN --mount`. A bind or a cache is copied onto the disk for the step, and removed before the disk is sealed.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::PathBuf;

use forkling_protocol::{Choice, Command, ImageRequest, MountSource, Placement, Request, STAGING, client};
use forkling_sources::dockerfile::{Mount, MountKind};

use super::files::{BUFFER, Selection};
use super::{Builder, agent};
use crate::runtime::Vm;
use crate::{Error, Result};

/// A mount whose target starts at the root, with the files that it begins with.
pub(super) struct Planned<'a> {
    pub mount: Mount,
    pub files: Option<Selection<'a>>,
}

fn staged(index: usize) -> String {
    format!("{STAGING}/{index}")
}

impl Builder<'_> {
    fn cache_file(&self, Mount { kind, owner, mode, .. }: &Mount) -> Option<PathBuf> {
        let MountKind::Cache { id, .. } = kind else { return None };
        let key = blake3::hash(format!("{id:?},{owner:?},{mode:?}").as_bytes());
        Some(self.downloads().join("caches").join(format!("{key}.tar")))
    }

    /// The tar that the mount begins with, if it has one.
    pub(super) fn fetch_mount(
        &mut self,
        Planned { mount, files }: &Planned<'_>,
    ) -> Result<Option<BufReader<File>>> {
        let cache = self.cache_file(mount).filter(|_| !self.options.no_cache);
        match cache.and_then(|path| File::open(path).ok()) {
            Some(kept) => Ok(Some(BufReader::with_capacity(BUFFER, kept))),
            None => files.as_ref().map(|files| self.fetch(files)).transpose(),
        }
    }

    /// Mounts the step's `index`th. A secret that is to be a variable goes into `command`.
    pub(super) fn mount(
        &self,
        guest: &Vm,
        (index, mount): (usize, &Mount),
        tar: Option<BufReader<File>>,
        command: &mut Command,
    ) -> Result<()> {
        let mut secret = "";
        let source = match &mount.kind {
            MountKind::Bind(_) | MountKind::Cache { .. } => MountSource::Staged { name: index.to_string() },
            MountKind::Memory { bytes } => MountSource::Memory { bytes: *bytes },
            MountKind::Secret { id, env, required } => {
                let Some(value) = self.options.secrets.get(id) else {
                    let lack = format!("the build was given no secret {id}");
                    ensure!(!required, invalid!("{lack}; pass --secret id={id},src=FILE"));
                    self.note(lack);
                    return Ok(());
                };
                secret = &value.0;
                command.env.extend(env.clone().map(|name| (name, secret.to_owned())));
                MountSource::Secret
            }
        };
        if let Some(tar) = tar {
            client::place(
                agent(guest)?,
                &Placement { destination: staged(index), ..Placement::default() },
                tar,
            )?;
        }
        let Mount { target: Some(target), read_only, owner, mode, .. } = mount.clone() else { return Ok(()) };
        let mount = forkling_protocol::Mount { source, target, read_only, owner, mode };
        Ok(client::mount(agent(guest)?, mount, secret.as_bytes())?)
    }

    /// Keeps the caches for later builds. Of two builds at once, the later one's stays.
    pub(super) fn unmount(&self, guest: &Vm, mounts: &[Planned<'_>]) -> Result<()> {
        for (index, Planned { mount, .. }) in mounts.iter().enumerate() {
            let Some(path) = self.cache_file(mount).filter(|_| !mount.read_only) else { continue };
            let folder = path.parent().expect("it is in the home");
            let file = fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
            let file = file.map_err(Error::on_file("write in", folder))?;
            let choice = Choice { sources: vec![staged(index)], ..Choice::default() };
            self.fill(file.as_file(), |out| Ok(client::gather(agent(guest)?, &choice, out)?))?;
            let kept = file.as_file().sync_all().and_then(|()| file.persist(&path).map_err(io::Error::from));
            kept.map_err(Error::on_file("write", &path))?;
        }
        Ok(client::perform(agent(guest)?, Request::Image(ImageRequest::Unmount))?)
    }
}
