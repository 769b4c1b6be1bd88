//! A hidden copy of a sandbox or checkpoint, with no network and its processes held, whose files can be read.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use forkling_protocol::stream::DataReader;
use forkling_protocol::{
    Process, Reply, Request, SurveyRequest, Surveyed, TreeOperation, TreeRequest, client,
};
use rustix::fs::FileType;

use super::files::{Files, unescape};
use crate::runtime::{BOOT_TIME, Vm, VmOptions};
use crate::sandbox::{Named, Sandboxes};
use crate::{Error, Result};

/// What one side's lists may take of the daemon's memory. That is about a million files.
const MAX_LISTED: usize = 256 << 20;
const PER_ENTRY: usize = 160;

pub(crate) struct View {
    guest: Arc<Vm>,
    sealed_at: SystemTime,
    pub processes: Vec<Process>,
    pub files: BTreeMap<String, Surveyed>,
}

/// A guest can talk for ever, or one byte at a time.
struct Timed(UnixStream, Instant);

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let left = self.1.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        self.0.set_read_timeout(Some(left))?;
        if Instant::now() >= self.1 { Err(std::io::ErrorKind::TimedOut.into()) } else { self.0.read(buffer) }
    }
}

fn ask(guest: &Vm, request: Request) -> Result<impl Read + use<>> {
    let mut stream = guest.agent(None)?;
    client::send(&mut stream, request)?;
    Ok(BufReader::with_capacity(64 << 10, Timed(stream, Instant::now() + BOOT_TIME)))
}

/// Hands each reply before `Done` to `keep`, which says how many bytes of text it kept.
fn gather(guest: &Vm, request: Request, mut keep: impl FnMut(Reply) -> Option<usize>) -> Result<()> {
    let mut stream = ask(guest, request)?;
    let mut kept = 0;
    while kept < MAX_LISTED {
        match client::receive(&mut stream, |_| {})? {
            Reply::Done => return Ok(()),
            reply => kept += PER_ENTRY + keep(reply).ok_or(forkling_protocol::Error::Unexpected)?,
        }
    }
    Err(invalid!("it has too many files; name the paths to compare"))
}

impl View {
    pub fn of(sandboxes: &Sandboxes, source: &Named, paths: &[String]) -> Result<Self> {
        let open = sandboxes.gate.enter()?;
        let _reservation = sandboxes.reserve_starts(1)?;
        let (checkpoint, record) = sandboxes.present_state(source)?;
        let mut _early_hold = None;
        let guest = sandboxes.runtime.start(&checkpoint, VmOptions::hidden(record.shape), |guest| {
            ensure!(guest.has_agent, invalid!("a probe guest has no files or processes"));
            // Asked for while the guest starts, so that its processes hardly run. One that has yet to boot refuses.
            _early_hold = ask(guest, Request::Survey(SurveyRequest::Hold)).ok();
            Ok(())
        })?;
        drop(open);
        Self::survey(guest.clone(), record.checkpoint.sealed_at, paths).map_err(|error| guest.abandon(error))
    }

    fn survey(guest: Arc<Vm>, sealed_at: SystemTime, paths: &[String]) -> Result<Self> {
        gather(&guest, Request::Survey(SurveyRequest::Hold), |_| None)?;

        let mut processes = Vec::new();
        gather(&guest, Request::Processes, |reply| {
            let Reply::Process(process) = reply else { return None };
            let text = process.command.len() + process.user.len() + process.state.len();
            processes.push(process);
            Some(text)
        })?;
        let mut files = BTreeMap::new();
        gather(&guest, Request::Survey(SurveyRequest::Files { paths: paths.to_vec() }), |reply| {
            let Reply::Surveyed(mut file) = reply else { return None };
            let text = file.path.len() + file.target.as_ref().map_or(0, String::len);
            files.insert(std::mem::take(&mut file.path), file);
            Some(text)
        })?;
        Ok(Self { guest, sealed_at, processes, files })
    }

    /// If the guest has ended, that is the better explanation of `error`.
    pub fn explain(&self, error: Error) -> Error {
        if self.guest.worker.has_exited() { self.guest.abandon(error) } else { error }
    }
}

impl Files for View {
    fn all(&self) -> &BTreeMap<String, Surveyed> {
        &self.files
    }

    fn sealed_at(&self) -> SystemTime {
        self.sealed_at
    }

    fn open(&self, path: &str) -> Result<Box<dyn Read>> {
        let stream = ask(&self.guest, Request::Survey(SurveyRequest::Read { path: path.to_owned() }))?;
        Ok(Box::new(DataReader::new(stream, drop)))
    }

    fn look_up(&self, path: &str) -> Result<Option<FileType>> {
        let request = TreeRequest::as_root(&unescape(path).to_string_lossy(), TreeOperation::Describe);
        match client::receive(&mut ask(&self.guest, Request::Tree(request))?, |_| {}) {
            Ok(Reply::Details(details)) => Ok(Some(FileType::from_raw_mode(details.mode))),
            Ok(_) | Err(forkling_protocol::Error::Failed(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
