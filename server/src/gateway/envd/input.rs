//! A command's input: in one piece, as a stream, and its end.

use base64::Engine;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use forkling_protocol::frame::Kind;
use forkling_protocol::{JobRequest, Reply, Request, Selector};
use serde::Deserialize;

use super::connect::{Call, EMPTY};
use super::envelope::Incoming;
use super::process::{Chosen, Nothing};
use crate::gateway::agent::{Conversation, unexpected};
use crate::http::problem::{Problem, Result};

/// Each piece costs a round trip to the agent.
const PIECE: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

struct Feed {
    conversation: Conversation,
    terminal: bool,
}

impl Feed {
    async fn open(call: &Call, job: Selector) -> Result<Self> {
        let mut conversation = call.open(Request::Job(JobRequest::Input { job })).await?;
        let Reply::Joined(joined) = conversation.reply().await? else { return Err(unexpected()) };
        Ok(Self { conversation, terminal: joined.terminal })
    }

    async fn write(&mut self, input: Input) -> Result<()> {
        let text = match (input, self.terminal) {
            (Input::Stdin(text), false) | (Input::Pty(text), true) => Ok(text),
            (_, true) => Err("the command has a terminal, so its input goes to `pty`"),
            (_, false) => Err("the command has no terminal, so its input goes to `stdin`"),
        };
        for piece in decode(&text.map_err(Problem::invalid)?)?.chunks(PIECE) {
            self.conversation.send(Kind::DATA, piece).await?;
            self.conversation.done().await?;
        }
        Ok(())
    }
}

/// Protobuf's JSON allows either alphabet, with or without padding.
fn decode(text: &str) -> Result<Vec<u8>> {
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let alphabet = if text.contains('-') || text.contains('_') { &URL_SAFE } else { &STANDARD };
    GeneralPurpose::new(alphabet, config)
        .decode(text)
        .map_err(|error| Problem::invalid(format!("the input is not base64: {error}")))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendInput {
    process: Selector,
    input: Input,
}

pub(super) async fn send(call: Call, SendInput { process, input }: SendInput) -> Result<String> {
    Feed::open(&call, process).await?.write(input).await.map(|()| EMPTY.to_owned())
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Event {
    Start(Chosen),
    Data { input: Input },
    KeepAlive(Nothing),
}

pub(super) async fn stream(call: Call, mut incoming: Incoming) -> Result<String> {
    let mut feed = None;
    while let Some(event) = incoming.next().await? {
        match (event, &mut feed) {
            (Event::Start(Chosen { process }), _) => feed = Some(Feed::open(&call, process).await?),
            (Event::Data { input }, Some(feed)) => feed.write(input).await?,
            (Event::Data { .. }, None) => return Err(Problem::invalid("input came before the start event")),
            (Event::KeepAlive(Nothing {}), _) => {}
        }
    }
    Ok(EMPTY.to_owned())
}

pub(super) async fn close(call: Call, Chosen { process }: Chosen) -> Result<String> {
    call.perform(Request::Job(JobRequest::CloseInput { job: process })).await
}
