//! Runs a cell, streams what comes of it, and interrupts it if the client leaves.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use forkling_protocol::{Eval, Notebook, Reply, Request};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::contexts::{language_named, parse};
use super::lines::{Line, Transcript};
use crate::gateway::agent::{Conversation, Target, unexpected};
use crate::http::{Problem, Result};

/// A write is the only way to notice a client that vanished without closing its connection.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const INTERRUPT_TIME: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cell {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

/// Interrupts the cell when dropped while still armed.
///
/// The cell's own connection must be dropped first. That is what keeps a waiting cell from starting, since
/// this request may be overtaken. An agent from before that rule withdraws the cell only on this request.
struct Interrupter(Option<(Target, Request)>);

impl Interrupter {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        if let Some(((target, request), runtime)) = self.0.take().zip(Handle::try_current().ok()) {
            let interrupt = async move { Conversation::open(&target, request).await?.done().await };
            runtime.spawn(async move { timeout(INTERRUPT_TIME, interrupt).await });
        }
    }
}

pub(super) async fn execute(target: Target, body: Bytes) -> Result<Response> {
    let Cell { code, context_id, language, env_vars } = parse(&body)?;
    let context = Some(match (context_id, language) {
        (Some(_), Some(_)) => return Err(Problem::invalid("give a context_id or a language, not both")),
        (Some(id), None) => id,
        (None, language) => language_named(language.as_deref())?.default_context().to_owned(),
    });
    let id = Some(RandomState::new().hash_one(target.id()));
    let notebook =
        Notebook { sandbox_env: target.info.settings.variables(), env: env_vars.unwrap_or_default() };

    let mut interrupter =
        Interrupter(Some((target.clone(), Request::Interrupt { context: context.clone(), id })));
    let eval = Eval { code, context, id, notebook: Some(notebook), ..Eval::default() };
    // The status waits for the cell's turn, so that an interpreter that cannot start is an HTTP error.
    let (conversation, count) = begin(&target, eval).await.inspect_err(|_| interrupter.disarm())?;
    let execution = Execution { conversation, transcript: Transcript::default(), interrupter };
    let first = Line::NumberOfExecutions { execution_count: count }.encode();
    let rest = stream::unfold(Some(execution), async |execution| Some(execution?.advance().await));
    let body = Body::from_stream(stream::iter([Ok(first)]).chain(rest));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

async fn begin(target: &Target, eval: Eval) -> Result<(Conversation, u64)> {
    let mut conversation = Conversation::open(target, Request::Eval(eval)).await?;
    match conversation.reply().await? {
        Reply::Began { count } => Ok((conversation, count)),
        Reply::Evaluated(_) => Err(Problem::conflict("the code was interrupted before it started")),
        _ => Err(unexpected()),
    }
}

struct Execution {
    conversation: Conversation,
    transcript: Transcript,
    interrupter: Interrupter,
}

impl Execution {
    /// The next lines, and itself unless they are the last.
    async fn advance(mut self) -> (io::Result<String>, Option<Self>) {
        let problem = loop {
            let Ok(frame) = timeout(KEEP_ALIVE, self.conversation.frame()).await else {
                return (Ok(Line::Keepalive.encode()), Some(self));
            };
            // A pause cuts the connection, and the cell is to carry on after it.
            let frame = frame.inspect_err(|_| self.interrupter.disarm());
            match frame.and_then(|frame| self.transcript.take(&frame)) {
                Ok(lines) if self.transcript.has_ended => {
                    self.interrupter.disarm();
                    return (Ok(lines), None);
                }
                Ok(lines) if lines.is_empty() => {}
                Ok(lines) => return (Ok(lines), Some(self)),
                Err(problem) => break problem,
            }
        };
        // It takes a broken connection for the SDKs to ask whether the sandbox is gone.
        if problem.status == StatusCode::BAD_GATEWAY {
            return (Err(io::Error::other(problem.message)), None);
        }
        let error = Line::Error { name: "UnexpectedEndOfExecution", value: &problem.message, traceback: "" };
        (Ok(error.encode() + &Line::EndOfExecution.encode()), None)
    }
}
