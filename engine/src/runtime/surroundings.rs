//! What a guest is connected to outside itself: the network under its rules, and its mounts.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use forkling_net::{Policy, Verdict};
use forkling_protocol::volume::{MountPoint, VolumeRequest};
use forkling_protocol::{FailureKind, PORT, Reply, Request, client};
use forkling_vmm::Worker;
use forkling_volume::{Folder, Session};

use crate::{Error, Result, Traffic};

/// How long a save waits for an operation on a mount. A guest that is halted or hung never answers.
const HOLD_TIME: Duration = Duration::from_secs(5);

type Log = Arc<dyn Fn(Verdict, &str) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Surroundings {
    pub policy: Policy,
    /// The certificate of the proxy's authority, if the guest needs to trust that.
    pub authority: Option<String>,
    pub mounts: Vec<Attachment>,
    /// Gets the network's lines, besides the console.
    pub log: Option<Log>,
}

impl Surroundings {
    /// For a guest that is no sandbox, and so has only rules for where it may go.
    pub fn limited_by(traffic: &Traffic) -> Result<Self> {
        Ok(Self {
            policy: Policy { narrowing: traffic.narrowing()?, ..Policy::default() },
            ..Self::default()
        })
    }
}

/// One mount of a guest.
#[derive(Clone)]
pub(crate) struct Attachment {
    pub point: MountPoint,
    pub folder: Result<Arc<Folder>>,
    /// The sandbox's id.
    pub holder: String,
}

impl Attachment {
    /// Asks the agent to mount it, without waiting.
    pub(super) fn request(&self, worker: &Worker) -> Result<UnixStream> {
        let mut stream = worker.connect_in_background(PORT)?;
        // If this fails, so does the wait for the answer.
        let _ = client::send(&mut stream, Request::Volume(VolumeRequest::Attach(self.point.clone())));
        Ok(stream)
    }

    /// Waits for the agent's answer, and then answers its operations until the guest stops.
    pub(super) fn serve(&self, mut stream: UnixStream, timeout: Duration) -> Result<()> {
        stream.set_read_timeout(Some(timeout)).map_err(Error::failed)?;
        match client::receive(&mut stream, |_| {}) {
            Ok(Reply::Done) => {}
            Err(forkling_protocol::Error::Failed(failure)) if failure.kind == FailureKind::Unsupported => {
                return Err(conflict!(
                    "the agent that it booted with has no mounts; build its template again"
                ));
            }
            Err(forkling_protocol::Error::Failed(failure)) => return Err(invalid!("{}", failure.message)),
            other => {
                return Err(failed!(
                    "its agent has not mounted it: {}",
                    other.err().unwrap_or(forkling_protocol::Error::Unexpected)
                ));
            }
        }
        stream.set_read_timeout(None).map_err(Error::failed)?;
        let folder = self.folder.clone().ok();
        let session = folder.map(|folder| Session::new(folder, self.holder.clone(), self.point.read_only));
        let serving =
            thread::Builder::new().name("mount".into()).spawn(move || Session::serve(session, stream));
        serving.map(drop).map_err(Error::failed)
    }
}

/// Keeps a guest from being saved between an operation on a mount and its answer, which a restore could not tell from
/// one that never arrived.
pub(crate) struct Hold(UnixStream);

impl Hold {
    pub(super) fn new(worker: &Worker) -> Option<Self> {
        let mut hold = Self(worker.connect_in_background(PORT).ok()?);
        hold.0.set_read_timeout(Some(HOLD_TIME)).ok()?;
        let _ = client::perform(&mut hold.0, Request::Volume(VolumeRequest::Hold));
        Some(hold)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = self.0.write_all(&[0]);
    }
}
