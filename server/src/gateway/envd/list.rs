//! Builds a JSON array from what a guest sends, up to a limit.

use axum::http::StatusCode;
use forkling_protocol::Reply;
use serde_json::Value;

use crate::gateway::agent::{Conversation, unexpected};
use crate::http::{Problem, Result};

const MAX_BYTES: usize = 32 << 20;

/// Held as text, which takes a tenth of the memory of a tree.
#[derive(Default)]
pub(super) struct List(String);

impl List {
    pub fn push(&mut self, item: &Value) -> Result<()> {
        let item = item.to_string();
        if self.0.len() + item.len() > MAX_BYTES {
            let message = format!("the answer would be longer than {} MiB", MAX_BYTES >> 20);
            return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, message));
        }
        self.0.extend([if self.0.is_empty() { "" } else { "," }, &item]);
        Ok(())
    }

    pub fn finish(self) -> String {
        format!("[{}]", self.0)
    }
}

/// Gives a reply's item, or nothing for a reply that does not fit.
type Convert = fn(Reply) -> Option<Value>;

/// A message whose one field holds the replies before `Done`.
pub(super) async fn gather(mut conversation: Conversation, field: &str, convert: Convert) -> Result<String> {
    let mut list = List::default();
    loop {
        match conversation.reply().await? {
            Reply::Done => return Ok(format!(r#"{{"{field}":[{}]}}"#, list.0)),
            reply => list.push(&convert(reply).ok_or_else(unexpected)?)?,
        }
    }
}
