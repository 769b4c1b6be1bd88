//! Streams that stand in for one to an agent, and change the request on its way.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Weak;
use std::{io, thread};

use forkling_protocol::stream::{read_frame, write_frame, write_message};
use forkling_protocol::{Call, Error, Eval, JobRequest, PORT, Request, client, version_1};
use forkling_vmm::Worker;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// Speaks the current version to the client, and version 1 to `agent`.
pub(super) fn for_version_1(agent: UnixStream, worker: Weak<Worker>) -> io::Result<UnixStream> {
    let workdir = move || {
        let stream = worker.upgrade().and_then(|worker| worker.connect(PORT).ok());
        Ok(client::defaults(stream.ok_or(Error::Disconnected)?)?.workdir)
    };
    adapt(agent, |mut client, mut agent| version_1::begin(&mut client, &mut agent, workdir))
}

/// Gives a sandbox's variables to the command or the cell that the client starts.
pub(crate) fn with_variables(
    agent: UnixStream,
    variables: BTreeMap<String, String>,
) -> io::Result<UnixStream> {
    adapt(agent, |mut client, mut agent| {
        let frame = read_frame(&mut client)?;
        let mut call = frame.message::<Call>();
        let own = match call.as_mut().map(|call| &mut call.request) {
            Ok(Request::Job(JobRequest::Start { base_env, .. })) => base_env,
            Ok(Request::Eval(Eval { notebook: Some(notebook), .. })) => &mut notebook.sandbox_env,
            Ok(Request::Eval(eval)) => &mut eval.sandbox_env,
            _ => return write_frame(&mut agent, frame.kind, &frame.payload),
        };
        *own = variables.into_iter().chain(std::mem::take(own)).collect();
        write_message(&mut agent, &call?)
    })
}

/// `begin` passes the request on, from the client to the agent. All else is copied as it is.
fn adapt(
    agent: UnixStream,
    begin: impl FnOnce(&UnixStream, &UnixStream) -> Result<(), Error> + Send + 'static,
) -> io::Result<UnixStream> {
    let (theirs, client) = UnixStream::pair()?;
    thread::Builder::new().spawn(move || {
        // Returning closes both streams, which is how a client learns of any failure here.
        if begin(&client, &agent).is_ok() {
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
