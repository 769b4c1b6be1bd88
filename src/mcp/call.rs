//! One use of a tool, and the parts of its answer.

use std::sync::Arc;

use anyhow::Result;
use rmcp::model::{CallToolResult, ContentBlock};

use super::cancellation::Cancellation;
use super::scope::Scope;
use crate::session::Session;

/// The most text in one part of an answer, which has to fit a model's context.
pub const MAX_TEXT: usize = 64 << 10;

/// What one use of a tool works with.
pub struct Call {
    pub session: Session,
    pub scope: Arc<Scope>,
    pub cancellation: Arc<Cancellation>,
}

impl Call {
    /// Every sandbox or checkpoint that the model names goes through here, and is used by its id from then on.
    pub fn find(&self, reference: &str) -> Result<String> {
        let id = self.scope.find(&self.session, reference)?;
        // That may have waited for a daemon to start.
        self.cancellation.check()?;
        Ok(id)
    }

    /// The daemon cannot stop halfway through making something. After a cancellation nobody learns the ids, so it goes.
    pub fn undo_if_cancelled(&self, made: &[&str]) -> Result<()> {
        if self.cancellation.is_cancelled() {
            made.iter().try_for_each(|id| self.scope.remove(&self.session, id))?;
        }
        self.cancellation.check()
    }
}

pub fn text(text: impl Into<String>) -> ContentBlock {
    let mut text = text.into();
    if text.len() > MAX_TEXT {
        let end = text.floor_char_boundary(MAX_TEXT);
        let whole = text.len();
        text.replace_range(end.., &format!("\n[{} more bytes left out]", whole - end));
    }
    ContentBlock::text(text)
}

pub fn said(words: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![text(words)])
}
