//! Puts the protocol's adapter between a client and an agent of version 1.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Weak;
use std::{io, thread};

use forkling_protocol::{Error, PORT, client, version_1};
use forkling_vmm::Worker;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// Returns a stream that stands in for `agent`, and speaks the current version.
pub(super) fn adapt(agent: UnixStream, worker: Weak<Worker>) -> io::Result<UnixStream> {
    let (theirs, client) = UnixStream::pair()?;
    let workdir = move || {
        let stream = worker.upgrade().and_then(|worker| worker.connect(PORT).ok());
        Ok(client::defaults(stream.ok_or(Error::Disconnected)?)?.workdir)
    };
    thread::Builder::new().spawn(move || {
        // Returning closes both streams, which is how a client learns of any failure here.
        if version_1::begin(&mut &client, &mut &agent, workdir).is_ok() {
            thread::scope(|scope| {
                if thread::Builder::new().spawn_scoped(scope, || relay(&client, &agent)).is_ok() {
                    relay(&agent, &client);
                }
            });
        }
    })?;
    Ok(theirs)
}

/// Copies one direction. Passes on both the end of the data and the hang-up, which agents tell apart.
fn relay(mut from: &UnixStream, mut to: &UnixStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = from.shutdown(Shutdown::Read);
    let _ = to.shutdown(Shutdown::Write);
    let _ = retry_on_intr(|| poll(&mut [PollFd::new(from, PollFlags::HUP)], None));
    let _ = to.shutdown(Shutdown::Both);
}
