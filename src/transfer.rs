//! `export` and `import`.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use forkling_engine::check_export;

use crate::output::print;
use crate::progress;
use crate::session::Session;

/// In place of a file's name, stands for standard input or output.
const STANDARD: &str = "-";

/// Writes all that is read through it.
struct Tee<R, W> {
    source: R,
    copy: W,
    failure: Option<io::Error>,
}

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(bytes)?;
        let written = self.copy.write_all(&bytes[..len]);
        written.map(|()| len).map_err(|error| self.failure.insert(error).kind().into())
    }
}

fn download(session: &Session, source: &str, copy: impl Write, path: &Path) -> Result<()> {
    let stream = session.client_for(source)?.export(source)?;
    let _spinner = progress::spinner("exporting");
    let mut tee = Tee { source: BufReader::new(stream), copy, failure: None };
    let checked = check_export(&mut tee);
    let written = tee.failure.map_or_else(|| tee.copy.flush(), Err);
    written.with_context(|| format!("cannot write {}", path.display()))?;
    checked.with_context(|| format!("the daemon could not export {source}, and its log says why"))
}

/// A file that exists is replaced only by an export that is whole and on disk.
pub fn export(session: &Session, source: &str, path: &Path) -> Result<u8> {
    if path == STANDARD {
        ensure!(!io::stdout().is_terminal(), "an export is binary; name a file, or redirect standard output");
        return download(session, source, io::stdout().lock(), path).map(|()| 0);
    }
    let cannot_write = || format!("cannot write {}", path.display());
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        let device = File::options().write(true).open(path).with_context(cannot_write)?;
        return download(session, source, device, path).map(|()| 0);
    }
    // A link stays one.
    let target = path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(cannot_write)?;
    let folder = target.parent().with_context(cannot_write)?;
    let unfinished =
        tempfile::Builder::new().prefix(".forkling-export").tempfile_in(folder).with_context(cannot_write)?;
    download(session, source, unfinished.as_file(), path)?;
    unfinished.as_file().sync_all().with_context(cannot_write)?;
    unfinished.persist(&target).map_err(io::Error::from).with_context(cannot_write)?;
    File::open(folder).and_then(|folder| folder.sync_all()).with_context(cannot_write).map(|()| 0)
}

pub fn import(session: &Session, path: &Path, name: Option<String>, connect: bool) -> Result<u8> {
    let source: Box<dyn Read> = match path == STANDARD {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?),
    };
    let client = session.client()?;
    let mut options = forkling_engine::ImportOptions::default();
    (options.name, options.connect) = (name, connect);
    let holder = progress::during("importing", || client.import(source, &options))?;
    print(holder.id).map(|()| 0)
}
