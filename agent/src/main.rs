//! The guest's PID 1: sets the system up, then serves the host over vsock.

mod boot;
mod cgroup;
mod child;
mod command;
mod defaults;
mod dial;
mod etc;
mod failure;
mod files;
mod hooks;
mod image;
mod metrics;
mod network;
mod openssl;
mod outlet;
mod pool;
mod processes;
mod python;
mod server;
mod start;
mod survey;
mod sys;
mod tree;
mod users;

use std::convert::Infallible;
use std::process::ExitCode;

use rustix::system::{RebootCommand, reboot};

use crate::failure::{Context, Result};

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
    let agent = server::Agent {
        children: child::Children::new(cgroup::create()?),
        machine: start::Machine::new()?,
        commands: command::Commands::default(),
        python: python::Contexts::default(),
        pool: pool::Pool::default(),
        watchers: tree::Watchers::default(),
    };
    let agent: &'static _ = Box::leak(Box::new(agent));
    agent.pool.run(|| agent.children.reap())?;
    agent.pool.warm()?;
    server::serve(agent, &sys::listen(forkling_protocol::PORT).context("cannot listen on vsock")?)
}
