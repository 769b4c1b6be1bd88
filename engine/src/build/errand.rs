//! What a build needs done with the machine's own network and tools, which the emulated host lacks.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use forkling_sources::Digest;
use forkling_sources::registry::{self, Credentials};
use serde::{Deserialize, Serialize};

use super::Builder;
use crate::{Cache, Error, Home, Login, Progress, Result, format_size};

const BETWEEN_LINES: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Errand {
    /// Into the home's downloads. The result is the image's digest.
    Pull { reference: String, login: Option<Login>, plain_http: bool },
    /// The disk of this default template, or else the empty one.
    BuildDisk(Option<String>),
}

type Run = dyn Fn(Errand, &dyn Fn(String)) -> Result<Option<Digest>> + Send + Sync;

/// Stands in for [`Errand::run`].
#[derive(Clone)]
pub struct Courier(pub Arc<Run>);

impl fmt::Debug for Courier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Courier")
    }
}

impl Errand {
    pub fn run(self, home: &Home, cache: &Cache, say: &dyn Fn(String)) -> Result<Option<Digest>> {
        let last = Cell::new(Instant::now());
        let now_and_then = |line: String| {
            if last.get().elapsed() > BETWEEN_LINES {
                last.set(Instant::now());
                say(line);
            }
        };
        let building =
            |Progress { step, fraction }| now_and_then(format!("{step}, {:.0}%", fraction * 100.0));
        match self {
            Self::Pull { reference, login, plain_http } => {
                let credentials =
                    login.map(|Login { username, password }| Credentials { username, password });
                let progress = |registry::Progress { bytes, total_bytes }| {
                    now_and_then(format!("pulled {} of {}", format_size(bytes), format_size(total_bytes)));
                };
                let options = registry::Options { credentials, plain_http };
                Ok(Some(registry::pull(&reference, &options, &home.downloads(), &progress)?.digest))
            }
            Self::BuildDisk(Some(template)) => cache.build_disk(&template, &building).map(|()| None),
            Self::BuildDisk(None) => cache.build_empty_disk(&building).map(|()| None),
        }
    }
}

impl Builder<'_> {
    /// An errand cannot be interrupted, so it gets a thread, which a cancelled build leaves to finish alone.
    pub(super) fn errand(&self, errand: Errand) -> Result<Option<Digest>> {
        let (home, cache, courier) =
            (self.core.home.clone(), self.core.cache.clone(), self.core.courier.clone());
        let (lines, said) = mpsc::channel();
        let thread = thread::Builder::new().name("errand".into()).spawn(move || {
            let say = |line| _ = lines.send(line);
            match courier {
                Some(Courier(run)) => run(errand, &say),
                None => errand.run(&home, &cache, &say),
            }
        });
        let thread = thread.map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?;
        loop {
            self.cancel.check()?;
            match said.recv_timeout(Duration::from_millis(100)) {
                Ok(line) => self.note(line),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return thread.join().unwrap_or_else(|_| Err(Error::failed("the errand panicked")));
                }
            }
        }
    }
}
