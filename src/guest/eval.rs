//! `eval`: Python in the guest's lasting interpreter.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use forkling_protocol::client::{self, Event};
use forkling_protocol::{Eval, Reply, Request};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{Connect, relay, unexpected};

pub fn eval(connect: &Connect, code: &str) -> Result<u8> {
    // With an id, Ctrl-C cannot hit someone else's code that ours is queued behind.
    let id = Some(RandomState::new().hash_one(code));
    let interrupt = move || Request::Interrupt { context: None, id };
    let mut stream = connect()?;
    let signals = Signals::new([SIGINT, SIGTERM])?;
    client::send(&mut stream, Request::Eval(Eval { code: code.to_owned(), id, ..Eval::default() }))?;
    let follow = |print: &mut dyn FnMut(Event<'_>)| client::receive(&mut &stream, print);
    let evaluation = match relay::print_output(connect, &stream, signals, move |_| interrupt(), follow)? {
        Some(Reply::Evaluated(evaluation)) => evaluation,
        Some(_) => return Err(unexpected()),
        None => {
            relay::notify(connect, interrupt());
            return Ok(relay::BROKEN_PIPE);
        }
    };
    if let Some(value) = evaluation.value {
        relay::print(Event::Stdout((value + "\n").as_bytes()))?;
    }
    if let Some(error) = &evaluation.error {
        relay::print(Event::Stderr(error.traceback.as_bytes()))?;
    }
    Ok(evaluation.error.is_some().into())
}
