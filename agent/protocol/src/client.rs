//! A blocking client. Each operation uses up a fresh stream to the agent's [`PORT`](crate::PORT).
//!
//! A guest can stay silent or talk for ever, so time-outs belong on the stream.

use std::collections::VecDeque;
use std::io::{Read, Write};

use crate::frame::{CHUNK, Kind};
use crate::stream::{read_frame, write_frame, write_message};
use crate::{
    Call, Command, Defaults, Error, Eval, Evaluation, Exit, ImageRequest, Placement, Reply, Request, Start,
    Started, VERSION,
};

/// Output as it arrives. The bytes are cut anywhere, even inside a character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
}

/// The end of what a command wrote to each of its two streams.
pub struct Output {
    streams: [VecDeque<u8>; 2],
    is_cut: [bool; 2],
    limit: usize,
}

impl Output {
    pub fn new(limit: usize) -> Self {
        Self { streams: Default::default(), is_cut: [false; 2], limit }
    }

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

/// Runs a command that takes no input, to its end.
pub fn run(
    mut stream: impl Read + Write,
    command: Command,
    on_event: impl FnMut(Event<'_>),
) -> Result<Exit, Error> {
    send(&mut stream, Request::Spawn(command))?;
    let Reply::Attached { .. } = receive(&mut stream, |_| {})? else { return Err(Error::Unexpected) };
    match receive(&mut stream, on_event)? {
        Reply::Exited(exit) => Ok(exit),
        _ => Err(Error::Unexpected),
    }
}

/// Sets the guest's clock, reseeds its kernel and, if given one, changes its identity.
pub fn start(mut stream: impl Read + Write, start: &Start) -> Result<Started, Error> {
    send(&mut stream, Request::Start(start.clone()))?;
    match receive(&mut stream, |_| {})? {
        Reply::Started(started) => Ok(started),
        _ => Err(Error::Unexpected),
    }
}

/// Runs Python in the default context. An exception is part of the result, not an error.
pub fn eval(
    mut stream: impl Read + Write,
    code: &str,
    on_event: impl FnMut(Event<'_>),
) -> Result<Evaluation, Error> {
    send(&mut stream, Request::Eval(Eval { code: code.to_owned(), ..Eval::default() }))?;
    match receive(&mut stream, on_event)? {
        Reply::Evaluated(evaluation) => Ok(evaluation),
        _ => Err(Error::Unexpected),
    }
}

/// Carries out a request whose only answer is `Done`.
pub fn perform(mut stream: impl Read + Write, request: Request) -> Result<(), Error> {
    send(&mut stream, request)?;
    done(&mut stream)
}

/// Applies an image's layer, a plain tar, to the guest's disk.
pub fn apply_layer(stream: impl Read + Write, tar: impl Read) -> Result<(), Error> {
    upload(stream, ImageRequest::Layer, tar)
}

/// Puts files on the guest's disk, as COPY does. The tar is a selection: see [`ImageRequest::Place`].
pub fn place(stream: impl Read + Write, placement: &Placement, tar: impl Read) -> Result<(), Error> {
    upload(stream, ImageRequest::Place(placement.clone()), tar)
}

/// Writes a selection of the guest's files, for [`place`]. Only `tar` bounds its size.
pub fn gather(mut stream: impl Read + Write, sources: &[String], mut tar: impl Write) -> Result<(), Error> {
    send(&mut stream, Request::Image(ImageRequest::Gather { sources: sources.to_vec() }))?;
    loop {
        let frame = read_frame(&mut stream)?;
        match frame.kind {
            Kind::DATA => tar.write_all(&frame.payload).map_err(Error::Local)?,
            Kind::END => return tar.flush().map_err(Error::Local),
            Kind::MESSAGE => {
                if let Reply::Failed(failure) = frame.message()? {
                    return Err(failure.into());
                }
            }
            _ => {}
        }
    }
}

/// Replaces what commands start with.
pub fn set_defaults(stream: impl Read + Write, defaults: &Defaults) -> Result<(), Error> {
    perform(stream, Request::Image(ImageRequest::SetDefaults(defaults.clone())))
}

/// What commands start with.
pub fn defaults(mut stream: impl Read + Write) -> Result<Defaults, Error> {
    send(&mut stream, Request::Image(ImageRequest::Defaults))?;
    match receive(&mut stream, |_| {})? {
        Reply::Defaults(defaults) => Ok(defaults),
        _ => Err(Error::Unexpected),
    }
}

/// Reads `tar` to its very end, where a reader that checks a digest reports a mismatch.
fn upload(mut stream: impl Read + Write, request: ImageRequest, mut tar: impl Read) -> Result<(), Error> {
    send(&mut stream, Request::Image(request))?;
    let mut chunk = Vec::with_capacity(CHUNK);
    while tar.by_ref().take(CHUNK as u64).read_to_end(&mut chunk).map_err(Error::Local)? > 0 {
        write_frame(&mut stream, Kind::DATA, &chunk)?;
        chunk.clear();
    }
    write_frame(&mut stream, Kind::END, &[])?;
    done(&mut stream)
}

fn done(stream: &mut impl Read) -> Result<(), Error> {
    match receive(stream, |_| {})? {
        Reply::Done => Ok(()),
        _ => Err(Error::Unexpected),
    }
}

/// Opens the conversation.
pub fn send(stream: &mut impl Write, request: Request) -> Result<(), Error> {
    write_message(stream, &Call { version: VERSION, request })
}

/// Returns the next known reply, handing over the output before it. `Failed` becomes an error.
pub fn receive(stream: &mut impl Read, mut on_event: impl FnMut(Event<'_>)) -> Result<Reply, Error> {
    loop {
        let frame = read_frame(stream)?;
        match frame.kind {
            Kind::STDOUT => on_event(Event::Stdout(&frame.payload)),
            Kind::STDERR => on_event(Event::Stderr(&frame.payload)),
            Kind::MESSAGE => match frame.message()? {
                Reply::Unknown => {}
                Reply::Failed(failure) => return Err(failure.into()),
                reply => return Ok(reply),
            },
            _ => {}
        }
    }
}
