//! A blocking client. Each operation uses up a fresh stream to the agent's [`PORT`](crate::PORT).
//!
//! A guest can stay silent or talk for ever, so time-outs belong on the stream.

use std::io::{Read, Write};

use crate::frame::Kind;
use crate::stream::{read_frame, write_message};
use crate::{Call, Error, Eval, Evaluation, Reply, Request, Start, Started, VERSION};

/// Output as it arrives. The bytes are cut anywhere, even inside a character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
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
    match receive(&mut stream, |_| {})? {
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
