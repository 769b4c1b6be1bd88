//! `mcp`: the tools that a model is offered. Their doc comments, and those of their arguments, are what it reads.

mod arguments;
mod guest;

use anyhow::Result;
use arguments::{Checkpoint, Create, Diff, Evaluate, File, Fork, Remove, Rollback, Run, WriteFile};
use forkling_engine::{CheckpointOptions, DEFAULT_TEMPLATE, DiffOptions};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};

use crate::arguments::SandboxOptions;
use crate::session::Session;
use crate::{compare, sandboxes, tree};

/// The most text in one part of an answer, which has to fit a model's context.
const MAX_TEXT: usize = 64 << 10;

pub fn serve() -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served =
        runtime.block_on(async { Ok(Tools.serve(rmcp::transport::stdio()).await?.waiting().await?) });
    // A command that is still running has nobody left to answer.
    runtime.shutdown_background();
    served.map(|_| 0)
}

/// A failure is the tool's and not the protocol's, so that the model gets to read it.
async fn answer(work: impl FnOnce(&Session) -> Result<CallToolResult> + Send + 'static) -> CallToolResult {
    let outcome = tokio::task::spawn_blocking(|| work(&Session::from_env()?)).await;
    let outcome = outcome.map_err(anyhow::Error::from).flatten();
    outcome.unwrap_or_else(|error| CallToolResult::error(vec![text(format!("{error:#}"))]))
}

fn text(text: impl Into<String>) -> ContentBlock {
    let mut text = text.into();
    if text.len() > MAX_TEXT {
        let (end, whole) = (text.floor_char_boundary(MAX_TEXT), text.len());
        text.replace_range(end.., &format!("\n[{} more bytes left out]", whole - end));
    }
    ContentBlock::text(text)
}

fn said(words: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![text(words)])
}

#[derive(Clone)]
struct Tools;

#[tool_handler(
    name = "forkling",
    instructions = "Linux sandboxes that can be checkpointed, forked and rolled back in milliseconds, with their \
        processes and variables intact. Create one, checkpoint it before a risky step, and fork it to try several \
        things from one state. Sandboxes outlast this connection, so remove those that you no longer need."
)]
impl ServerHandler for Tools {}

#[tool_router]
impl Tools {
    /// Start a Linux sandbox, and return its id. The same name again returns the existing sandbox.
    #[tool(annotations(destructive_hint = false))]
    async fn create(&self, Parameters(Create { name, template }): Parameters<Create>) -> CallToolResult {
        let template = template.unwrap_or_else(|| DEFAULT_TEMPLATE.to_owned());
        answer(|session| {
            let options =
                sandboxes::options_of(session, SandboxOptions { template, ..Default::default() }, name)?;
            Ok(said(sandboxes::start(session, options)?.1.id.as_str()))
        })
        .await
    }

    /// Run a shell command as root, and return the end of its output and its exit code.
    #[tool]
    async fn run(&self, Parameters(run): Parameters<Run>) -> CallToolResult {
        answer(|session| guest::run(session, run)).await
    }

    /// Run Python in the sandbox's lasting interpreter, where variables stay between calls. Returns its output, its last value, and plots as images.
    #[tool]
    async fn evaluate(&self, Parameters(evaluate): Parameters<Evaluate>) -> CallToolResult {
        answer(|session| guest::evaluate(session, evaluate)).await
    }

    /// Return a text file, or a PNG or JPEG image.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(&self, Parameters(file): Parameters<File>) -> CallToolResult {
        answer(|session| guest::read_file(session, file)).await
    }

    /// Create or replace a text file, and any folders that it needs.
    #[tool(annotations(idempotent_hint = true))]
    async fn write_file(&self, Parameters(file): Parameters<WriteFile>) -> CallToolResult {
        answer(|session| guest::write_file(session, file)).await
    }

    /// List a folder.
    #[tool(annotations(read_only_hint = true))]
    async fn list_files(&self, Parameters(folder): Parameters<File>) -> CallToolResult {
        answer(|session| guest::list_files(session, folder)).await
    }

    /// Keep a sandbox's whole state (memory, processes and files) to fork or roll back to, and return the checkpoint's id.
    #[tool(annotations(destructive_hint = false))]
    async fn checkpoint(
        &self,
        Parameters(Checkpoint { sandbox, name }): Parameters<Checkpoint>,
    ) -> CallToolResult {
        let mut options = CheckpointOptions::default();
        options.name = name;
        answer(move |session| Ok(said(session.client_for(&sandbox)?.checkpoint(&sandbox, &options)?.id)))
            .await
    }

    /// Start independent copies of a sandbox or a checkpoint, and return their ids, one a line.
    #[tool(annotations(destructive_hint = false))]
    async fn fork(&self, Parameters(Fork { source, count }): Parameters<Fork>) -> CallToolResult {
        answer(move |session| {
            let children = session.client_for(&source)?.fork(&source, count.unwrap_or(1))?;
            Ok(said(Vec::from_iter(children.iter().map(|child| child.id.as_str())).join("\n")))
        })
        .await
    }

    /// Take a sandbox to a checkpoint. It keeps its id, and loses whatever no checkpoint has kept.
    #[tool(annotations(idempotent_hint = true))]
    async fn rollback(
        &self,
        Parameters(Rollback { sandbox, checkpoint }): Parameters<Rollback>,
    ) -> CallToolResult {
        answer(move |session| {
            session.client_for(&sandbox)?.rollback(&sandbox, &checkpoint)?;
            Ok(said(format!("{sandbox} is at {checkpoint}")))
        })
        .await
    }

    /// List the files (A added, M changed, D removed) and processes that differ between two sandboxes or checkpoints.
    #[tool(annotations(read_only_hint = true))]
    async fn diff(&self, Parameters(Diff { from, to, paths, patches }): Parameters<Diff>) -> CallToolResult {
        let mut options = DiffOptions::default();
        (options.paths, options.patches) = (paths, patches);
        answer(move |session| {
            let lines = compare::lines(&session.client_for(&from)?.diff(&from, &to, &options)?);
            Ok(said(if lines.is_empty() { "no differences".to_owned() } else { lines.join("\n") }))
        })
        .await
    }

    /// Show all sandboxes (●) and checkpoints (○), each below what it came from.
    #[tool(annotations(read_only_hint = true))]
    async fn tree(&self) -> CallToolResult {
        answer(|session| Ok(said(tree::draw(&session.client()?.tree(None)?)))).await
    }

    /// Delete a sandbox or a checkpoint for good. What was made from it stays.
    #[tool]
    async fn remove(&self, Parameters(Remove { target }): Parameters<Remove>) -> CallToolResult {
        answer(move |session| Ok(session.client_for(&target)?.remove(&target).map(|()| said("removed"))?))
            .await
    }
}
