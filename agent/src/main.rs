//! The guest's PID 1: sets the system up, then serves the host over vsock.
//!
//! `server` accepts connections and routes each one's request: to `files`, to `process`, to `interpreter`, to `volumes`, or to one of
//! the small modules beside them. The messages are in `forkling-protocol`.

#[macro_use]
mod answer;

mod boot;
mod cgroup;
mod child;
mod defaults;
mod dial;
mod etc;
mod files;
mod growth;
mod hooks;
mod image;
mod interpreter;
mod metrics;
mod mounts;
mod openssl;
mod outlet;
mod pool;
mod process;
mod server;
mod start;
mod survey;
mod sys;
mod trust;
mod users;
mod volumes;

use std::convert::Infallible;
use std::process::ExitCode;

use rustix::system::{RebootCommand, reboot};

use crate::answer::{Context, Result};

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("forkling-agent only runs as the first process of a guest");
        return ExitCode::FAILURE;
    }
    let Err(error) = run();
    // By this message the host tells a failure from a reboot, so it must leave the serial port first.
    eprintln!("forkling-agent: {error}");
    let _ = rustix::termios::tcdrain(std::io::stderr());
    let _ = reboot(RebootCommand::Restart);
    ExitCode::FAILURE
}

fn run() -> Result<Infallible> {
    boot::set_up()?;
    image::fill_run();
    openssl::install_provider()?;
    let children: &'static _ = Box::leak(Box::new(child::Children::new(cgroup::create()?)));
    let agent = Box::leak(Box::new(server::Agent {
        children,
        contexts: interpreter::Contexts::new(children),
        growth: growth::Growth::default(),
        jobs: process::Jobs::new(children),
        machine: start::Machine::new()?,
        mounts: volumes::Mounts::default(),
        watchers: files::Watchers::default(),
    }));
    pool::run(|| children.reap())?;
    pool::warm()?;
    server::serve(agent, &sys::listen(forkling_protocol::PORT).context("cannot listen on vsock")?)
}
