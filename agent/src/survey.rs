//! Shows the host a copy of a guest that exists only to be compared with another.

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkling_protocol::frame::encode_message;
use forkling_protocol::stream::DataWriter;
use forkling_protocol::{Identity, Reply, SurveyRequest, Surveyed};

use crate::answer::{Context, Result, reply, unsupported};
use crate::start::Machine;
use crate::{cgroup, etc};

pub fn handle(machine: &Machine, connection: &File, request: SurveyRequest) -> Result<()> {
    let identity = machine.identity();
    match request {
        SurveyRequest::Hold => cgroup::freeze()?,
        SurveyRequest::Files { paths } => {
            let mut out = BufWriter::with_capacity(64 << 10, connection);
            paths.iter().try_for_each(|path| walk(unescape(path), identity.as_ref(), &mut out))?;
            out.flush()?;
        }
        SurveyRequest::Read { path } => {
            let mut out = DataWriter::new(connection);
            read(&unescape(&path), identity.as_ref(), &mut out)
                .context(format_args!("cannot read {path}"))?;
            return out.finish();
        }
        SurveyRequest::Unknown => return Err(unsupported()),
    }
    reply(connection, &Reply::Done)
}

/// The contents to show for a file that names the sandbox. That two sandboxes have two names is no change.
fn anonymous(path: &Path, identity: Option<&Identity>) -> io::Result<Option<Vec<u8>>> {
    identity.map_or(Ok(None), |identity| etc::without_identity(path, identity))
}

fn read(path: &Path, identity: Option<&Identity>, out: &mut impl Write) -> io::Result<()> {
    match anonymous(path, identity)? {
        Some(contents) => out.write_all(&contents),
        None => io::copy(&mut File::open(path)?, out).map(drop),
    }
}

fn walk(top: PathBuf, identity: Option<&Identity>, out: &mut impl Write) -> Result<()> {
    let disk = fs::metadata("/")?.dev();
    let mut waiting = match fs::symlink_metadata(&top) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(()),
        found => vec![(found.context(format_args!("cannot find {}", top.display()))?, top)],
    };
    while let Some((found, path)) = waiting.pop() {
        if found.dev() == disk {
            let mut visit = || -> io::Result<_> {
                for entry in found.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
                    waiting.push(entry.and_then(|entry| Ok((entry.metadata()?, entry.path())))?);
                }
                describe(&path, &found, identity)
            };
            let surveyed = visit().context(format_args!("cannot read {}", path.display()))?;
            out.write_all(&encode_message(&Reply::Surveyed(surveyed))?)?;
        }
    }
    Ok(())
}

fn describe(path: &Path, found: &Metadata, identity: Option<&Identity>) -> io::Result<Surveyed> {
    let contents = if found.is_file() { anonymous(path, identity)? } else { None };
    let target = found.is_symlink().then(|| fs::read_link(path)).transpose()?;
    Ok(Surveyed {
        path: escape(path.as_os_str()),
        mode: found.mode(),
        owner: (found.uid(), found.gid()),
        size: contents.map_or(found.len(), |contents| contents.len() as u64),
        inode: found.ino(),
        changed: found.ctime().saturating_mul(1_000_000_000).saturating_add(found.ctime_nsec()),
        target: target.map(|target| escape(target.as_os_str())),
    })
}

fn escape(path: &OsStr) -> String {
    let mut text = String::with_capacity(path.len());
    for chunk in path.as_bytes().utf8_chunks() {
        text += &chunk.valid().replace('\\', r"\x5c");
        chunk.invalid().iter().for_each(|byte| _ = write!(text, r"\x{byte:02x}"));
    }
    text
}

fn unescape(text: &str) -> PathBuf {
    let mut pieces = text.split(r"\x");
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let parts = piece.split_at_checked(2);
        match parts.and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].into_iter().chain(rest.bytes())),
            None => bytes.extend(r"\x".bytes().chain(piece.bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}
