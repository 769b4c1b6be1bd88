//! Starts, finds, lists, resizes and signals commands.

use std::collections::BTreeMap;

use forkling_protocol::{Command, JobInfo, JobRequest, Reply, Request, Selector, TerminalSize};
use serde::Deserialize;
use serde_json::json;

use super::connect::{Call, Messages};
use super::follow::follow;
use super::list::gather;
use crate::http::problem::{Problem, Result};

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

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

pub(super) async fn start(call: Call, Start { process, pty, tag, stdin }: Start) -> Result<Messages> {
    if process.cmd.is_empty() {
        return Err(Problem::invalid("the command is empty"));
    }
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
        terminal: pty.map(Into::into),
        timeout_ms: call.timeout_ms,
    };
    let base_env = own.into_iter().chain(info.settings.env.clone()).collect();
    follow(call.target, JobRequest::Start { command, base_env, tag }).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Chosen {
    pub process: Selector,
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
    call.perform(Request::Job(JobRequest::Resize { job: process, size: pty.into() })).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendSignal {
    process: Selector,
    signal: Signal,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Signal {
    Name(String),
    Number(i32),
}

pub(super) async fn send_signal(call: Call, SendSignal { process, signal }: SendSignal) -> Result<String> {
    let signal = match signal {
        Signal::Name(name) if name == "SIGNAL_SIGKILL" => 9,
        Signal::Name(name) if name == "SIGNAL_SIGTERM" => 15,
        Signal::Number(number @ (9 | 15)) => number,
        _ => return Err(Problem::invalid("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
    };
    call.perform(Request::Job(JobRequest::Signal { job: process, signal })).await
}
