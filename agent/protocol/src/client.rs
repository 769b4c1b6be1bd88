//! A blocking client. Each operation uses up a fresh stream to the agent's [`PORT`](crate::PORT).
//!
//! A guest can stay silent or talk for ever, so time-outs belong on the stream.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};

use crate::context::{Eval, Evaluation};
use crate::error::{Error, FailureKind, Result};
use crate::frame::{CHUNK, Frame, Kind, encode_message};
use crate::image::{Choice, Defaults, ImageRequest, Mount, Placement};
use crate::job::{Command, Exit, JobRequest, Receipt, Selector};
use crate::message::{Call, Reply, Request, Start, Started, VERSION};
use crate::stream::{DataReader, DataWriter, read_frame, write_frame, write_message};
use crate::tree::{Details, ROOT, TreeOperation, TreeRequest};

/// Output as it arrives. The bytes are cut anywhere, even inside a character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// Standard output, or all that a terminal shows.
    Stdout(&'a [u8]),
    /// Standard error.
    Stderr(&'a [u8]),
}

/// The end of what a command wrote to each of its two streams.
pub struct Output {
    streams: [VecDeque<u8>; 2],
    is_cut: [bool; 2],
    limit: usize,
}

impl Output {
    /// Keeps the last `limit` bytes of each stream.
    pub fn new(limit: usize) -> Self {
        Self { streams: Default::default(), is_cut: [false; 2], limit }
    }

    /// Appends a piece of output.
    pub fn add(&mut self, event: Event<'_>) {
        let (index, bytes) = match event {
            Event::Stdout(bytes) => (0, bytes),
            Event::Stderr(bytes) => (1, bytes),
        };
        let stream = &mut self.streams[index];
        stream.extend(bytes);
        self.is_cut[index] |= stream.drain(..stream.len().saturating_sub(self.limit)).len() > 0;
    }

    /// Standard output and standard error, each with a first line that says so if its start was dropped.
    pub fn text(mut self) -> [String; 2] {
        [0, 1].map(|index| {
            let note = if self.is_cut[index] { "[earlier output left out]\n" } else { "" };
            format!("{note}{}", String::from_utf8_lossy(self.streams[index].make_contiguous()))
        })
    }
}

/// A command that has started. Dropping this leaves it running.
pub struct Job<S> {
    stream: S,
    /// The process's id in the guest.
    pub pid: u32,
}

impl<S: Read + Write> Job<S> {
    /// Hands over the command's output until it ends.
    pub fn wait(mut self, mut on_event: impl FnMut(Event<'_>)) -> Result<Exit> {
        let mut offset = 0;
        loop {
            let frame = read_frame(&mut self.stream)?;
            match understand(&frame, &mut on_event)? {
                Some(Reply::Exited(exit)) => return Ok(exit),
                Some(_) => return Err(Error::Unexpected),
                None if matches!(frame.kind, Kind::STDOUT | Kind::STDERR) => {
                    offset += frame.payload.len() as u64;
                    // If the connection has failed, the next read says so.
                    let _ = write_message(&mut self.stream, &Receipt { offset, last: true });
                }
                None => {}
            }
        }
    }
}

/// Starts a command, by default as root.
pub fn spawn<S: Read + Write>(mut stream: S, mut command: Command) -> Result<Job<S>> {
    command.user.get_or_insert_with(|| ROOT.to_owned());
    let request = Request::Job(JobRequest::Start { command, base_env: BTreeMap::new(), tag: None });
    let mut opening = encode_message(&Call { version: VERSION, request })?;
    // Sent with the request, so that the command never waits for this client to come back.
    opening.extend(encode_message(&Receipt { offset: 0, last: true })?);
    stream.write_all(&opening)?;
    stream.flush()?;
    let Reply::Joined(joined) = receive(&mut stream, |_| {})? else { return Err(Error::Unexpected) };
    Ok(Job { stream, pid: joined.pid })
}

/// Runs a command that takes no input to its end, by default as root.
pub fn run(stream: impl Read + Write, command: Command, on_event: impl FnMut(Event<'_>)) -> Result<Exit> {
    spawn(stream, command)?.wait(on_event)
}

/// Gives a command all of `input`, and leaves its input open.
pub fn feed(mut stream: impl Read + Write, pid: u32, mut input: impl Read) -> Result<()> {
    ask(&mut stream, Request::Job(JobRequest::Input { job: Selector::Pid(pid) }))?;
    let mut buffer = vec![0; CHUNK];
    loop {
        match input.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => {
                write_frame(&mut stream, Kind::DATA, &buffer[..length])?;
                done(&mut stream)?;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::Local(error)),
        }
    }
}

/// The request that signals a command's process group. `SIGKILL` reaches all that the command started.
pub fn signal(pid: u32, signal: i32) -> Request {
    Request::Job(JobRequest::Signal { job: Selector::Pid(pid), signal })
}

/// Begins a file operation on root's behalf, and returns the stream for the rest.
pub fn open<S: Write>(mut stream: S, path: &str, operation: TreeOperation) -> Result<S> {
    send(&mut stream, Request::Tree(TreeRequest::as_root(path, operation)))?;
    Ok(stream)
}

/// Describes a file, or gives `None` if there is none.
pub fn describe(stream: impl Read + Write, path: &str) -> Result<Option<Details>> {
    match receive(&mut open(stream, path, TreeOperation::Describe)?, |_| {}) {
        Ok(Reply::Details(details)) => Ok(Some(details)),
        Ok(_) => Err(Error::Unexpected),
        Err(Error::Failed(failure)) if failure.kind == FailureKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Makes a folder and its parents for root, unless they are there.
pub fn make_folder(stream: impl Read + Write, path: &str) -> Result<()> {
    receive(&mut open(stream, path, TreeOperation::MakeDir)?, |_| {}).map(drop)
}

/// Sets the guest's clock, reseeds its kernel and, if given one, changes its identity.
pub fn start(stream: impl Read + Write, start: &Start) -> Result<Started> {
    let reply = ask(stream, Request::Start(start.clone()))?;
    if let Reply::Started(started) = reply { Ok(started) } else { Err(Error::Unexpected) }
}

/// Runs Python in the default context. An exception is part of the result, not an error.
pub fn eval(mut stream: impl Read + Write, code: &str, on_event: impl FnMut(Event)) -> Result<Evaluation> {
    send(&mut stream, Request::Eval(Eval { code: code.to_owned(), ..Eval::default() }))?;
    let reply = receive(&mut stream, on_event)?;
    if let Reply::Evaluated(evaluation) = reply { Ok(evaluation) } else { Err(Error::Unexpected) }
}

/// Carries out a request whose only answer is `Done`.
pub fn perform(mut stream: impl Read + Write, request: Request) -> Result<()> {
    send(&mut stream, request)?;
    done(&mut stream)
}

/// Applies an image's layer, a plain tar, to the guest's disk.
pub fn apply_layer(stream: impl Read + Write, tar: impl Read) -> Result<()> {
    upload(stream, ImageRequest::Layer, tar)
}

/// Puts files on the guest's disk, as COPY does. The tar is a selection: see [`ImageRequest::Place`].
pub fn place(stream: impl Read + Write, placement: &Placement, tar: impl Read) -> Result<()> {
    upload(stream, ImageRequest::Place(placement.clone()), tar)
}

/// Writes a selection of the guest's files, for [`place`]. Only `tar` bounds its size.
pub fn gather(mut stream: impl Read + Write, choice: &Choice, mut tar: impl Write) -> Result<()> {
    send(&mut stream, Request::Image(ImageRequest::Gather(choice.clone())))?;
    io::copy(&mut DataReader::new(stream, drop), &mut tar).and_then(|_| tar.flush()).map_err(blame)
}

/// Mounts something for a step of a build. Only a secret has `contents`.
pub fn mount(stream: impl Read + Write, mount: Mount, contents: &[u8]) -> Result<()> {
    upload(stream, ImageRequest::Mount(mount), contents)
}

/// Replaces what commands start with.
pub fn set_defaults(stream: impl Read + Write, defaults: &Defaults) -> Result<()> {
    perform(stream, Request::Image(ImageRequest::SetDefaults(defaults.clone())))
}

/// What commands start with.
pub fn defaults(stream: impl Read + Write) -> Result<Defaults> {
    let reply = ask(stream, Request::Image(ImageRequest::Defaults))?;
    if let Reply::Defaults(defaults) = reply { Ok(defaults) } else { Err(Error::Unexpected) }
}

/// Reads `tar` to its very end, where a reader that checks a digest reports a mismatch.
fn upload(mut stream: impl Read + Write, request: ImageRequest, mut tar: impl Read) -> Result<()> {
    send(&mut stream, Request::Image(request))?;
    let mut data = DataWriter::new(&mut stream);
    io::copy(&mut tar, &mut data).map_err(blame)?;
    data.finish()?;
    done(&mut stream)
}

/// Tells the stream's failure in a copy from that of the host's own file.
fn blame(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(Error::Local)
}

fn done(stream: &mut impl Read) -> Result<()> {
    if receive(stream, |_| {})? == Reply::Done { Ok(()) } else { Err(Error::Unexpected) }
}

/// Sends a request, and gives its first reply.
fn ask(mut stream: impl Read + Write, request: Request) -> Result<Reply> {
    send(&mut stream, request)?;
    receive(&mut stream, |_| {})
}

/// Opens the conversation.
pub fn send(stream: &mut impl Write, request: Request) -> Result<()> {
    write_message(stream, &Call { version: VERSION, request })
}

/// Returns the next known reply, handing over the output before it. `Failed` becomes an error.
pub fn receive(stream: &mut impl Read, mut on_event: impl FnMut(Event<'_>)) -> Result<Reply> {
    loop {
        if let Some(reply) = understand(&read_frame(stream)?, &mut on_event)? {
            return Ok(reply);
        }
    }
}

/// The known reply in a frame, if any. Output goes to `on_event`, and `Failed` becomes an error.
pub fn understand(frame: &Frame, on_event: &mut impl FnMut(Event<'_>)) -> Result<Option<Reply>> {
    match frame.kind {
        Kind::STDOUT => on_event(Event::Stdout(&frame.payload)),
        Kind::STDERR => on_event(Event::Stderr(&frame.payload)),
        Kind::MESSAGE => match frame.message()? {
            Reply::Unknown => {}
            Reply::Failed(failure) => return Err(failure.into()),
            reply => return Ok(Some(reply)),
        },
        _ => {}
    }
    Ok(None)
}
