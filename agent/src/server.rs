//! Accepts the host's connections and routes each one's request.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use forkling_protocol::stream::read_frame;
use forkling_protocol::volume::VolumeRequest;
use forkling_protocol::{Call, Reply, Request, Started, SurveyRequest, VERSION, frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketFlags, accept_with, recv};

use crate::answer::{Connection, Context, Result, reply, report, unsupported};
use crate::child::Children;
use crate::files::Watchers;
use crate::growth::Growth;
use crate::interpreter::Contexts;
use crate::process::Jobs;
use crate::start::Machine;
use crate::volumes::Mounts;
use crate::{dial, etc, files, hooks, image, metrics, pool, process, survey, sys, trust};

pub struct Agent {
    pub children: &'static Children,
    pub contexts: Contexts,
    pub growth: Growth,
    pub jobs: Jobs,
    pub machine: Machine,
    pub mounts: Mounts,
    pub watchers: Watchers,
}

pub fn serve(agent: &'static Agent, listener: &OwnedFd) -> Result<Infallible> {
    // Connections whose request has yet to arrive.
    let mut silent: Vec<Connection> = Vec::new();
    loop {
        let sockets = silent.iter().map(AsFd::as_fd).chain([listener.as_fd()]);
        let mut sockets: Vec<_> = sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = agent.machine.time_to_sync().and_then(|time| Timespec::try_from(time).ok());
        if poll(&mut sockets, timeout.as_ref()) == Ok(0) && agent.machine.take_due_sync() {
            // If this fails, the kernel writes the files later.
            let _ = pool::run(|| drop(etc::sync()));
        }
        match accept_with(listener, SocketFlags::CLOEXEC) {
            // Over vsock's loopback, any user of the guest could otherwise ask to be root.
            Ok(socket) if sys::is_from_host(&socket) => silent.push(Arc::new(socket.into())),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            // Out of memory or descriptors, which passes as operations end.
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
        silent.retain(|connection| !admit(agent, connection));
    }
}

/// Takes the connection on, unless it has said nothing yet.
fn admit(agent: &'static Agent, connection: &Connection) -> bool {
    let mut head = [0; 1024];
    let length = match recv(connection, &mut head, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN | Errno::INTR) => return false,
        Ok((0, _)) | Err(_) => return true,
        Ok((length, _)) => length,
    };
    let owned = connection.clone();
    let outcome = if let Ok(Some(_)) = frame::decode(&head[..length]) {
        receive(connection).and_then(|request| match request {
            // A restored guest answers sooner for not waking another thread. Only growth and hooks
            // block, and all other requests are meant to wait for them.
            Request::Start(_)
            | Request::Eval(_)
            | Request::Survey(SurveyRequest::Hold)
            | Request::Volume(VolumeRequest::Attach(_)) => handle(agent, connection, request),
            _ => pool::run(move || conclude(&owned, handle(agent, &owned, request))),
        })
    } else {
        pool::run(move || {
            conclude(&owned, receive(&owned).and_then(|request| handle(agent, &owned, request)))
        })
    };
    if let Err(error) = outcome {
        report(connection, error);
    }
    true
}

/// Boot programs wait for the first start, by when the clock is set and the mounts are there.
static BOOTED: std::sync::Once = std::sync::Once::new();

fn receive(connection: &File) -> Result<Request> {
    Ok(read_frame(&mut &*connection)?.message::<Call>()?.request)
}

fn handle(agent: &'static Agent, connection: &Connection, request: Request) -> Result<()> {
    let done = |()| reply(connection, &Reply::Done);
    match request {
        Request::Start(start) => {
            let is_copy = agent.machine.start(&start)?;
            start.capacity.iter().for_each(|capacity| agent.growth.note(capacity));
            agent.mounts.keep_only(&start.mounts);
            if let Some(Err(error)) = start.authority.as_deref().map(trust::install) {
                eprintln!("forkling-agent warns: cannot install the proxy's certificate: {error}");
            }
            BOOTED.call_once(|| hooks::BOOT.run(agent.children));
            if is_copy {
                agent.contexts.reseed();
                hooks::AFTER_FORK.run(agent.children);
            }
            reply(connection, &Reply::Started(Started { version: VERSION }))
        }
        Request::Job(request) => process::handle(&agent.jobs, connection, request),
        Request::Processes => process::list(connection).and_then(done),
        Request::Eval(eval) => agent.contexts.submit(connection.clone(), eval),
        Request::Interrupt { context, id } => {
            agent.contexts.interrupt(context.as_deref(), id);
            done(())
        }
        Request::Context { operation, env } => agent.contexts.manage(connection, operation, env),
        Request::Tree(request) => files::handle(&agent.watchers, connection, request),
        Request::Image(request) => image::handle(&agent.machine, connection, request),
        Request::Survey(request) => survey::handle(&agent.machine, connection, request),
        Request::Volume(request) => agent.mounts.handle(connection, request),
        Request::PollWatcher { id } => agent.watchers.poll(connection, &id).and_then(done),
        Request::RemoveWatcher { id } => agent.watchers.remove(&id).and_then(done),
        Request::Dial { port } => dial::dial(connection, port),
        Request::Freeze { frozen } => {
            sys::freeze_root(frozen).context("cannot freeze or thaw the disk").and_then(done)
        }
        Request::Growth { memory } => agent.growth.check(memory).and_then(done),
        Request::Metrics => reply(connection, &Reply::Metrics(metrics::measure()?)),
        Request::Unknown => Err(unsupported()),
    }
}

/// After a failure, waits for the host to hang up: closing on unread data could lose the reply.
fn conclude(connection: &File, outcome: Result<()>) {
    if let Err(error) = outcome {
        report(connection, error);
        let _ = io::copy(&mut &*connection, &mut io::sink());
    }
}
