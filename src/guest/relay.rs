//! Carries output, input and signals between this process and something running in the guest.

use std::io::{self, Write};
use std::net::Shutdown;
use std::thread;

use anyhow::{Context, Result};
use forkling_protocol::client::{self, Event};
use forkling_protocol::{Error, JobRequest, Request, Selector};
use forkling_server::Tunnel;
use signal_hook::iterator::Signals;

use super::{Connect, defused};

/// Prints the output that `follow` reads from `stream`, or gives `None` once nobody reads ours. Meanwhile each
/// signal becomes a request on a connection of its own, where no backlog of data can delay it.
pub fn print_output<T>(
    connect: &Connect,
    stream: &Tunnel,
    mut signals: Signals,
    on_signal: impl Fn(i32) -> Request + Send,
    follow: impl FnOnce(&mut dyn FnMut(Event<'_>)) -> Result<T, Error>,
) -> Result<Option<T>> {
    let handle = signals.handle();
    let mut printed = Ok(true);
    let outcome = thread::scope(|scope| {
        scope.spawn(move || signals.forever().for_each(|signal| notify(connect, on_signal(signal))));
        let outcome = follow(&mut |event| {
            if matches!(printed, Ok(true)) {
                printed = print(event);
            }
            if !matches!(printed, Ok(true)) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        });
        handle.close();
        outcome
    });
    if printed? { outcome.map(Some).map_err(defused) } else { Ok(None) }
}

/// Failure is not reported: it means that the target or the sandbox is gone, which shows elsewhere.
pub fn notify(connect: &Connect, request: Request) {
    if let Ok(stream) = connect() {
        let _ = client::perform(stream, request);
    }
}

/// Stops what runs in the guest, and gives the code that a shell reports for a program whose reader went away.
pub fn give_up(connect: &Connect, stop: Request) -> Result<u8> {
    notify(connect, stop);
    Ok(128 + 13)
}

/// Returns false if nobody reads that stream any more.
pub fn print(event: Event<'_>) -> Result<bool> {
    let written = match event {
        Event::Stdout(bytes) => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Event::Stderr(bytes) => io::stderr().write_all(bytes),
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}

/// The thread is never joined: the command may end while it waits for input.
pub fn forward_stdin(connect: &Connect, pid: u32) -> Result<()> {
    let feeding = connect()?;
    let closing = connect()?;
    thread::spawn(move || {
        // Both fail once the command has ended, which shows elsewhere.
        let _ = client::feed(feeding, pid, io::stdin());
        let _ = client::perform(closing, Request::Job(JobRequest::CloseInput { job: Selector::Pid(pid) }));
    });
    Ok(())
}
