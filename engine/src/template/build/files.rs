//! COPY and ADD: files from the context, a stage or a URL.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use forkling_protocol::{Placement, client};
use forkling_sources::context;
use forkling_sources::dockerfile::Copy;
use forkling_sources::registry::Download;

use super::{Builder, Stage, agent};
use crate::{Error, HostTask, Result};

/// Fails rather than take more than it has room for.
struct Bounded<W>(W, u64);

impl<W: Write> Write for Bounded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let full = || io::Error::other("the files are larger than the template's disk");
        self.1 = self.1.checked_sub(bytes.len() as u64).ok_or_else(full)?;
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Where files are taken from.
pub(super) enum Place<'a> {
    /// A tar.
    Context(&'a Path),
    Stage(Box<Stage>),
}

/// Files that a step takes, and has yet to fetch.
pub(super) struct Selection<'a> {
    place: Place<'a>,
    copy: Copy,
    /// Stands for them in the cache's keys.
    pub key: String,
}

impl Builder<'_> {
    /// For a context, this also refuses what is missing or too large, before any of it is written.
    pub(super) fn select<'a>(&self, place: Place<'a>, copy: Copy) -> Result<Selection<'a>> {
        let key = match &place {
            Place::Context(tar) => {
                context::select(tar, &copy, self.shape.disk_bytes, io::sink())?.to_string()
            }
            Place::Stage(stage) => format!("{},{:?}", stage.origin, copy.choice()),
        };
        Ok(Selection { place, copy, key })
    }

    /// The files as a tar for the agent. Those of a stage take this build's guest away.
    pub(super) fn fetch(
        &mut self,
        Selection { place, copy, key }: &Selection<'_>,
    ) -> Result<BufReader<File>> {
        let limit = self.shape.disk_bytes;
        match place {
            Place::Context(tar) => self.spool(|out| match context::select(tar, copy, limit, out)? {
                again if again.to_string() == *key => Ok(()),
                _ => Err(conflict!("its files changed during the build")),
            }),
            Place::Stage(stage) => {
                let other = self.guest_at(&stage.files)?;
                self.spool(|out| Ok(client::gather(agent(&other)?, &copy.choice(), out)?))
            }
        }
    }

    /// The destination starts at the root.
    pub(super) fn copy(&mut self, stage: &mut Stage, place: Place<'_>, copy: Copy) -> Result<()> {
        let placement = Placement {
            destination: copy.destination.clone(),
            owner: copy.chown.clone(),
            mode: copy.chmod.clone(),
        };
        let selection = self.select(place, copy)?;
        self.change(stage, &("copy", &placement, &selection.key), |this, files| {
            let tar = this.fetch(&selection)?;
            Ok(client::place(this.agent_at(files)?, &placement, tar)?)
        })
    }

    /// Adds the file at `url` as `copy` says, whatever sources that has.
    pub(super) fn add_url(&mut self, stage: &mut Stage, url: &str, copy: &Copy) -> Result<()> {
        let digest = self.run_host_task(HostTask::Download {
            project: self.project.clone(),
            url: url.to_owned(),
            checksum: copy.checksum.as_deref().map(str::parse).transpose()?,
            limit: self.shape.disk_bytes,
            egress: self.templates.egress.entries(),
        })?;
        let digest = digest.ok_or_else(|| failed!("the download gave no file"))?;
        let folder = self.templates.home.scratch();
        let tar = tempfile::NamedTempFile::new_in(&folder).map_err(Error::on_file("write in", &folder))?;
        let file = Download::path(&self.downloads(), &digest);
        let copy = context::pack_download(&file, url, copy, tar.as_file())?;
        self.copy(stage, Place::Context(tar.path()), copy)
    }

    /// What `fill` writes, in a file that has no name.
    fn spool(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<BufReader<File>> {
        let folder = self.templates.home.scratch();
        let mut file = tempfile::tempfile_in(&folder).map_err(Error::on_file("write in", &folder))?;
        self.fill(&file, fill)?;
        file.rewind().map_err(Error::on_file("read in", &folder))?;
        Ok(BufReader::with_capacity(BUFFER, file))
    }

    /// Has `fill` write no more to `file` than the template's disk holds.
    pub(super) fn fill(&self, file: &File, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let mut out = Bounded(BufWriter::with_capacity(BUFFER, file), self.shape.disk_bytes);
        fill(&mut out)?;
        out.flush().map_err(Error::on_file("write in", self.templates.home.path()))
    }
}

pub(super) const BUFFER: usize = 1 << 20;
