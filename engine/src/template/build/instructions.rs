//! RUN, WORKDIR and COPY, whichever way they were written.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use forkling_protocol::{Command, Placement, client};
use forkling_sources::context;
use forkling_sources::dockerfile::Copy;

use super::{Builder, Stage, agent, defaults};
use crate::{Error, Result};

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

impl Builder<'_> {
    pub(super) fn run(&mut self, stage: &mut Stage, command: &Command) -> Result<()> {
        self.change(stage, &("run", command), |this, files| {
            let guest = this.guest_at(files)?;
            this.execute(&guest, command, true)?.check("it")
        })?;
        // What the command left running or in memory would be missing after a hit in the cache.
        self.end_guest();
        Ok(())
    }

    /// `folder` starts at the root.
    pub(super) fn set_workdir(&mut self, stage: &mut Stage, folder: &str) -> Result<()> {
        let mut parts = Vec::new();
        for part in folder.split('/').filter(|part| !["", "."].contains(part)) {
            if part == ".." { _ = parts.pop() } else { parts.push(part) }
        }
        stage.config.workdir = Some(format!("/{}", parts.join("/")));
        let defaults = defaults(&stage.config);
        self.change(stage, &("workdir", &defaults), |this, files| {
            Ok(client::set_defaults(this.agent_at(files)?, &defaults)?)
        })
    }

    /// Copies from the tar `context`. The destination starts at the root.
    pub(super) fn copy(&mut self, stage: &mut Stage, context: &Path, copy: &Copy) -> Result<()> {
        let limit = self.shape.disk_bytes;
        // This first pass also refuses what is too large, before any of it is written.
        let digest = context::select(context, copy, limit, io::sink())?;
        self.change(stage, &("copy", placement(copy), digest), |this, files| {
            let selection = this.spool(|out| match context::select(context, copy, limit, out)? {
                again if again == digest => Ok(()),
                _ => Err(conflict!("its files changed during the build")),
            })?;
            Ok(client::place(this.agent_at(files)?, &placement(copy), selection)?)
        })
    }

    pub(super) fn copy_from(&mut self, stage: &mut Stage, source: &Stage, copy: &Copy) -> Result<()> {
        self.change(stage, &("copy from", placement(copy), &source.origin, &copy.sources), |this, files| {
            let other = this.guest_at(&source.files)?;
            let selection = this.spool(|out| Ok(client::gather(agent(&other)?, &copy.sources, out)?))?;
            Ok(client::place(this.agent_at(files)?, &placement(copy), selection)?)
        })
    }

    /// What `fill` writes, in a file that has no name.
    fn spool(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<BufReader<File>> {
        const BUFFER: usize = 1 << 20;
        let folder = self.templates.home.scratch();
        let mut file = tempfile::tempfile_in(&folder).map_err(Error::on_file("write in", &folder))?;
        let mut out = Bounded(BufWriter::with_capacity(BUFFER, &file), self.shape.disk_bytes);
        fill(&mut out)?;
        out.flush().map_err(Error::on_file("write in", &folder))?;
        drop(out);
        file.rewind().map_err(Error::on_file("read in", &folder))?;
        Ok(BufReader::with_capacity(BUFFER, file))
    }
}

fn placement(copy: &Copy) -> Placement {
    Placement { destination: copy.destination.clone(), owner: copy.chown.clone(), mode: copy.mode() }
}
