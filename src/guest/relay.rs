//! Carries output, input and signals between this process and something running in the guest.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use anyhow::{Context, Result};
use forkling_protocol::client::{self, Event};
use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::stream::write_frame;
use forkling_protocol::{Reply, Request};
use signal_hook::iterator::Signals;

use super::{Connect, defused};

/// What a shell reports for a program whose reader went away.
pub const BROKEN_PIPE: u8 = 128 + 13;

/// Prints output up to the next reply, or gives `None` once nobody reads ours. Meanwhile each
/// signal becomes a request on a connection of its own, where no backlog of data can delay it.
pub fn until_reply(
    connect: &Connect,
    mut stream: &TcpStream,
    mut signals: Signals,
    on_signal: impl Fn(i32) -> Request + Send,
) -> Result<Option<Reply>> {
    let handle = signals.handle();
    let mut printed = Ok(true);
    let reply = thread::scope(|scope| {
        scope.spawn(move || signals.forever().for_each(|signal| notify(connect, on_signal(signal))));
        let socket = stream;
        let reply = client::receive(&mut stream, |event| {
            if matches!(printed, Ok(true)) {
                printed = print(event);
            }
            if !matches!(printed, Ok(true)) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        handle.close();
        reply
    });
    if printed? { reply.map(Some).map_err(defused) } else { Ok(None) }
}

/// Failure is not reported: it means that the target or the sandbox is gone, which shows elsewhere.
pub fn notify(connect: &Connect, request: Request) {
    if let Ok(stream) = connect() {
        let _ = client::perform(stream, request);
    }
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
pub fn forward_stdin(stream: &TcpStream) -> Result<()> {
    let mut stream = stream.try_clone().context("cannot share the connection")?;
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK];
        loop {
            match io::stdin().read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return write_frame(&mut stream, Kind::END, &[]),
                Ok(length) => write_frame(&mut stream, Kind::DATA, &buffer[..length])?,
            }
        }
    });
    Ok(())
}
