//! Streams a command's output, and keeps count of what clients have been sent.
//!
//! The agent keeps output until it has a receipt for it, so a pause loses none. Receipts that a pause
//! overtakes would mean duplicates, so the daemon also remembers its own count and skips up to that.

use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forkling_protocol::frame::Kind;
use forkling_protocol::{Exit, JobRequest, Joined, Receipt, Reply, Request};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::connect::{Messages, too_late};
use crate::daemon::deliveries::Count;
use crate::gateway::agent::{Conversation, Target, reply_in, unexpected};
use crate::http::Result;

pub(super) const KEEP_ALIVE: &str = r#"{"event":{"keepalive":{}}}"#;

struct Follower {
    conversation: Conversation,
    terminal: bool,
    /// Whether this call started the command, and so set its time limit.
    is_starter: bool,
    /// Of the next byte from the agent.
    offset: u64,
    /// What lies before this went to an earlier client.
    fresh_from: u64,
    /// The offset in the last receipt. None once the agent can get no more.
    receipted: Option<u64>,
    sent: Count,
}

pub(super) async fn follow(target: Target, request: JobRequest) -> Result<Messages> {
    let is_starter = matches!(request, JobRequest::Start { .. });
    let mut conversation = Conversation::open(&target, Request::Job(request)).await?;
    let Reply::Joined(Joined { pid, key, terminal, offset }) = conversation.reply().await? else {
        return Err(unexpected());
    };
    let sent = target.daemon.deliveries.count(&target.info.id, key);
    let fresh_from = if is_starter { 0 } else { sent.load(Relaxed) };
    let follower =
        Follower { conversation, terminal, is_starter, offset, fresh_from, receipted: Some(offset), sent };
    let rest = stream::try_unfold(Some(follower), |follower| async move {
        let Some(mut follower) = follower else { return Ok(None) };
        let (message, is_last) = follower.next().await?;
        Ok(Some((message, (!is_last).then_some(follower))))
    });
    Ok(stream::iter([Ok(event("start", json!({ "pid": pid })))]).chain(rest).boxed())
}

impl Follower {
    /// The next message, and whether it is the last.
    async fn next(&mut self) -> Result<(String, bool)> {
        loop {
            // Being asked for more means that the message before has been taken.
            if self.receipted.is_some_and(|receipted| receipted < self.offset) {
                let receipt = self.receipt(false);
                let is_sent = self.conversation.send(Kind::MESSAGE, &receipt).await.is_ok();
                self.receipted = is_sent.then_some(self.offset);
            }
            let frame = self.conversation.frame().await?;
            let name = match frame.kind {
                Kind::STDOUT if self.terminal => "pty",
                Kind::STDOUT => "stdout",
                Kind::STDERR => "stderr",
                _ => match reply_in(&frame)? {
                    Some(Reply::Exited(exit)) => return self.end(exit).map(|message| (message, true)),
                    Some(_) => return Err(unexpected()),
                    None => continue,
                },
            };
            let old = usize::try_from(self.fresh_from.saturating_sub(self.offset)).unwrap_or(usize::MAX);
            self.offset = self.offset.saturating_add(frame.payload.len() as u64);
            if let Some(fresh @ [_, ..]) = frame.payload.get(old..) {
                self.sent.fetch_max(self.offset, Relaxed);
                return Ok((event("data", json!({ name: BASE64_STANDARD.encode(fresh) })), false));
            }
        }
    }

    fn end(&self, Exit { code, signal, timed_out }: Exit) -> Result<String> {
        self.conversation.target.daemon.deliveries.forget(&self.sent);
        let status = match (code, signal) {
            _ if timed_out && self.is_starter => return Err(too_late()),
            (Some(code), _) => format!("exit status {code}"),
            (None, Some(9)) => "signal: killed".to_owned(),
            (None, Some(15)) => "signal: terminated".to_owned(),
            (None, Some(signal)) => format!("signal: {signal}"),
            (None, None) => return Err(unexpected()),
        };
        let exit_code = code.map_or(-1, i32::from);
        let error = (code != Some(0)).then_some(&status);
        let end =
            json!({ "exitCode": exit_code, "exited": code.is_some(), "status": status, "error": error });
        Ok(event("end", end))
    }

    fn receipt(&self, last: bool) -> Vec<u8> {
        serde_json::to_vec(&Receipt { offset: self.offset, last }).expect("plain data always encodes")
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.conversation.send_if_possible(Kind::MESSAGE, &self.receipt(true));
    }
}

fn event(name: &str, body: Value) -> String {
    format!(r#"{{"event":{{"{name}":{body}}}}}"#)
}
