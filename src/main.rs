//! The `forkling` command line.
//!
//! `arguments` declares the commands and their flags, and `run` below hands each to its module. Most get the daemon's
//! client from `session`, call it, and print through `output`.

mod annotations;
mod arguments;
mod bench;
mod compare;
mod config;
mod credentials;
mod daemon;
mod demo;
mod doctor;
mod duration;
mod guest;
mod listing;
mod machine;
mod mcp;
mod names;
mod output;
mod packaging;
mod page;
mod prerequisites;
mod progress;
mod sandboxes;
mod scratch;
mod session;
mod ssh;
mod store;
mod team;
mod templates;
mod transfer;
mod tree;
mod variables;

use std::process::ExitCode;

use anyhow::Result;
use arguments::{Command, Format, Query};
use clap::Parser;
use output::{FAILURE, report};
use session::Session;

fn main() -> ExitCode {
    forkling_engine::run_worker_if_asked();
    forkling_emulator::run_init_if_asked();
    ExitCode::from(match Command::try_parse() {
        Ok(command) => run(command).unwrap_or_else(|error| {
            report(&error);
            FAILURE
        }),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { FAILURE } else { 0 }
        }
    })
}

fn run(command: Command) -> Result<u8> {
    let is_about_this_machine =
        matches!(command, Command::Doctor(_) | Command::Bench(_) | Command::Serve(_) | Command::Ca);
    let session = &if is_about_this_machine { Session::local()? } else { Session::from_env()? };
    match command {
        Command::Doctor(arguments) => doctor::doctor(session, arguments),
        Command::Setup(options) => daemon::setup(session, &options),
        Command::Demo { file } => demo::demo(file.as_deref()),
        Command::Bench(options) => bench::bench(session, options),
        Command::Serve(options) => daemon::serve(session, options),
        Command::Start(Format { json }) => daemon::start(session, json),
        Command::Ui { print } => page::open(session, print),
        Command::Env => daemon::environment(session),
        Command::Ca => daemon::authority(session),
        Command::Stop => daemon::stop(session),
        Command::Drain => daemon::drain(session),
        Command::Completions { shell } => packaging::completions(shell),
        Command::PackageFiles { man_pages, library } => packaging::write_files(session, &man_pages, &library),
        Command::Status(Format { json }) => daemon::status(session, json),

        Command::Create { options, variables, name } => sandboxes::create(session, options, &variables, name),
        Command::Run { options, exec, command } => sandboxes::run(session, options, &exec, &command),
        Command::Pause { sandboxes } => sandboxes::pause(session, &sandboxes),
        Command::Resume { sandboxes, reboot } => sandboxes::resume(session, &sandboxes, reboot),
        Command::Fork { sandbox, count, reboot, labels } => {
            sandboxes::fork(session, &sandbox, count, reboot, labels)
        }
        Command::Rm { sandboxes, tree, keep } => sandboxes::remove(session, &sandboxes, tree, keep),
        Command::Rollback { sandbox, checkpoint } => sandboxes::rollback(session, &sandbox, &checkpoint),
        Command::Set(arguments) => sandboxes::set(session, arguments),
        Command::Tree(arguments) => tree::tree(session, arguments),
        Command::Stats(Format { json }) => listing::stats(session, json),
        Command::Diff(arguments) => compare::diff(session, arguments),
        Command::Each(arguments) => compare::each(session, arguments),
        Command::Mcp(arguments) => mcp::serve(session, arguments),
        Command::Cp { source, destination } => sandboxes::copy(session, &source, &destination),
        Command::Checkpoint(arguments) => sandboxes::checkpoint(session, arguments),
        Command::Export { source, file } => transfer::export(session, &source, &file),
        Command::Import { file, name, connect } => transfer::import(session, &file, name, connect),
        Command::Template(command) => templates::template(session, command),
        Command::Df(Format { json }) => store::usage(session, json),
        Command::Gc(Format { json }) => store::collect(session, json),
        Command::Verify(Format { json }) => store::verify(session, json),
        Command::Ls(arguments) => listing::list(session, arguments),
        Command::Volume(command) => team::volume(session, command),
        Command::Secret(command) => team::secret(session, command),
        Command::Project(command) => team::project(session, command),
        Command::Key(command) => team::key(session, command),
        Command::Usage(arguments) => team::usage(session, arguments),
        Command::Events(arguments) => team::events(session, arguments),
        Command::Webhook(command) => team::webhook(session, command),
        Command::Inspect(Query { sandbox, json }) => listing::inspect(session, &sandbox, json),
        Command::Logs { sandbox } => listing::logs(session, &sandbox),

        Command::Exec { options, sandbox, command } => {
            session.with_agent(&sandbox, |connect| guest::exec(connect, &options, &command))
        }
        Command::Eval { sandbox, code } => {
            let code = if code == "-" { std::io::read_to_string(std::io::stdin())? } else { code };
            session.with_agent(&sandbox, |connect| guest::eval(connect, &code))
        }
        Command::Shell { sandbox, user } => {
            session.with_agent(&sandbox, |connect| guest::shell(connect, user.as_deref()))
        }
        Command::Ssh(arguments) => ssh::ssh(session, arguments),
        Command::Forward { sandbox, ports, listen } => sandboxes::forward(session, &sandbox, listen, ports),
        Command::Ps(Query { sandbox, json }) => {
            session.with_agent(&sandbox, |connect| guest::ps(connect, json))
        }
    }
}
