//! The SDKs' process service: starts, finds, lists, resizes and signals commands, and feeds them input.

use std::collections::BTreeMap;

use base64::Engine;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use forkling_protocol::frame::Kind;
use forkling_protocol::{Command, JobInfo, JobRequest, Reply, Request, Selector, TerminalSize};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Call, EMPTY, Messages};
use super::envelope::Incoming;
use super::follow::follow;
use super::list::gather;
use crate::gateway::agent::{Conversation, unexpected};
use crate::http::{Problem, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

fn terminal_size(Pty { size }: Pty) -> TerminalSize {
    TerminalSize { rows: size.rows, columns: size.cols }
}

pub(super) async fn start(call: Call, Start { process, pty, tag, stdin }: Start) -> Result<Messages> {
    ensure!(!process.cmd.is_empty(), Problem::invalid("the command is empty"));
    let info = &call.target.info;
    let own =
        [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", info.id.as_str()), ("E2B_TEMPLATE_ID", &info.template)];
    let own = own.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let command = Command {
        argv: [process.cmd].into_iter().chain(process.args).collect(),
        env: process.envs,
        // At E2B a relative folder is in the user's home, whatever the template's working folder.
        cwd: process.cwd.map(|cwd| if cwd.starts_with(['/', '~']) { cwd } else { format!("~/{cwd}") }),
        user: call.user.clone(),
        // Older SDKs cannot say, and expect it open.
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(terminal_size),
        timeout_ms: call.timeout_ms,
    };
    let base_env = own.into_iter().chain(info.settings.variables()).collect();
    follow(call.target, JobRequest::Start { command, base_env, tag }).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Chosen {
    process: Selector,
}

pub(super) async fn connect(call: Call, Chosen { process }: Chosen) -> Result<Messages> {
    follow(call.target, JobRequest::Follow { job: process }).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

pub(super) async fn list(call: Call, _: Nothing) -> Result<String> {
    let convert = |reply| {
        let Reply::Job(JobInfo { pid, tag, argv, env, cwd }) = reply else { return None };
        let config = json!({ "cmd": argv.first(), "args": argv.get(1..), "envs": env, "cwd": cwd });
        Some(json!({ "pid": pid, "tag": tag, "config": config }))
    };
    gather(call.open(Request::Job(JobRequest::List)).await?, "processes", convert).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Update {
    process: Selector,
    pty: Pty,
}

pub(super) async fn update(call: Call, Update { process, pty }: Update) -> Result<String> {
    call.perform(Request::Job(JobRequest::Resize { job: process, size: terminal_size(pty) })).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendSignal {
    process: Selector,
    /// Its name or its number.
    signal: Value,
}

pub(super) async fn send_signal(call: Call, SendSignal { process, signal }: SendSignal) -> Result<String> {
    let signal = match (signal.as_str(), signal.as_i64()) {
        (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => 9,
        (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => 15,
        _ => return Err(Problem::invalid("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
    };
    call.perform(Request::Job(JobRequest::Signal { job: process, signal })).await
}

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
    let decoded = GeneralPurpose::new(alphabet, config).decode(text);
    decoded.map_err(|error| Problem::invalid(format!("the input is not base64: {error}")))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendInput {
    process: Selector,
    input: Input,
}

pub(super) async fn send_input(call: Call, SendInput { process, input }: SendInput) -> Result<String> {
    Feed::open(&call, process).await?.write(input).await.map(|()| EMPTY.to_owned())
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Event {
    Start(Chosen),
    Data { input: Input },
    KeepAlive(Nothing),
}

pub(super) async fn stream_input(call: Call, mut incoming: Incoming) -> Result<String> {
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

pub(super) async fn close_input(call: Call, Chosen { process }: Chosen) -> Result<String> {
    call.perform(Request::Job(JobRequest::CloseInput { job: process })).await
}
