//! `mcp`: the tools that a model is offered. Their doc comments, and those of their arguments, are what it reads.

mod arguments;
mod call;
mod commands;
mod guest;
mod scope;
mod search;
mod texts;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use arguments::{
    Annotate, ApplyPatch, Checkpoint, Create, Diff, Each, Evaluate, File, Fork, Kill, ReadMore, Remove,
    Rollback, Run, Tree, Wait, WriteFile,
};
use call::{Call, Cancellation, said};
use forkling_engine::{CheckpointOptions, DEFAULT_TEMPLATE};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, ProgressNotificationParam};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use scope::Scope;
use texts::Texts;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::RwLock;

use crate::arguments::{McpArguments, SandboxOptions};
use crate::sandboxes;
use crate::session::Session;

/// For the calls that are open at the end to stop their work.
const LAST_CALLS: Duration = Duration::from_secs(5);
/// Between two reports of progress.
const PROGRESS: Duration = Duration::from_secs(2);

type Context = RequestContext<RoleServer>;

pub fn serve(session: &Session, arguments: McpArguments) -> Result<u8> {
    let tools = Tools {
        scope: Arc::new(Scope::open(session, arguments)?),
        texts: Arc::default(),
        open_calls: Arc::default(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let served = serve_until_stopped(tools.clone()).await;
        let _ = tokio::time::timeout(LAST_CALLS, tools.open_calls.write()).await;
        served
    });
    // A read of standard input cannot be interrupted.
    runtime.shutdown_background();
    served.map(|()| 0)
}

/// However the service ends, it cancels the calls that are open.
async fn serve_until_stopped(tools: Tools) -> Result<()> {
    let mut terminated = signal(SignalKind::terminate())?;
    let service = async {
        tools.serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    };
    tokio::select! {
        served = service => served,
        _ = terminated.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}

#[derive(Clone)]
struct Tools {
    scope: Arc<Scope>,
    texts: Arc<Texts>,
    /// Each call holds it for reading.
    open_calls: Arc<RwLock<()>>,
}

impl Tools {
    /// A failure is the tool's and not the protocol's, so that the model gets to read it.
    async fn answer(
        &self,
        context: Context,
        work: impl FnOnce(&Call) -> Result<CallToolResult> + Send + 'static,
    ) -> CallToolResult {
        let _open = self.open_calls.read().await;
        let cancellation = Arc::<Cancellation>::default();
        let last_line = Arc::<Mutex<String>>::default();
        let mut task = tokio::task::spawn_blocking({
            let (scope, texts) = (self.scope.clone(), self.texts.clone());
            let (cancellation, last_line) = (cancellation.clone(), last_line.clone());
            || work(&Call { session: Session::from_env()?, scope, cancellation, texts, last_line })
        });
        let outcome = tokio::select! {
            outcome = &mut task => outcome,
            never = report_progress(&context, &last_line) => match never {},
            () = context.ct.cancelled() => {
                cancellation.cancel();
                task.await
            }
        };
        let outcome = outcome.map_err(anyhow::Error::from).flatten();
        outcome.unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))]))
    }
}

/// If the client has asked, tells it the seconds that have passed and the last line of output.
async fn report_progress(context: &Context, last_line: &Mutex<String>) -> std::convert::Infallible {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    let began = std::time::Instant::now();
    loop {
        tokio::time::sleep(PROGRESS).await;
        let mut report = ProgressNotificationParam::new(token.clone(), began.elapsed().as_secs_f64());
        report.message = last_line.lock().ok().map(|line| line.clone()).filter(|line| !line.is_empty());
        let _ = context.peer.notify_progress(report).await;
    }
}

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
    async fn create(&self, context: Context, Parameters(given): Parameters<Create>) -> CallToolResult {
        let template = given.template.unwrap_or_else(|| DEFAULT_TEMPLATE.to_owned());
        self.answer(context, |call| {
            let options = SandboxOptions { template, ..Default::default() };
            let options = sandboxes::options_of(&call.session, options, given.name)?;
            // A retry finds a sandbox that has a name, and may be using it already.
            let has_name = options.name.is_some();
            let id = call.scope.create(&call.session, options)?;
            if !has_name {
                call.undo_if_cancelled(&[&id])?;
            }
            Ok(said(id))
        })
        .await
    }

    /// Run a shell command as root, and return the end of its output and its exit code.
    #[tool]
    async fn run(&self, context: Context, Parameters(run): Parameters<Run>) -> CallToolResult {
        self.answer(context, |call| commands::run(call, run)).await
    }

    /// Wait for a background command, and return its output since the last wait, and its exit code if it has ended.
    #[tool(annotations(destructive_hint = false))]
    async fn wait(&self, context: Context, Parameters(given): Parameters<Wait>) -> CallToolResult {
        self.answer(context, |call| commands::wait(call, given)).await
    }

    /// End a background command, and all that it started.
    #[tool]
    async fn kill(&self, context: Context, Parameters(given): Parameters<Kill>) -> CallToolResult {
        self.answer(context, |call| commands::kill(call, given)).await
    }

    /// Edit, add, rename or delete files by a patch. If any part does not fit, no file is changed.
    #[tool]
    async fn apply_patch(
        &self,
        context: Context,
        Parameters(given): Parameters<ApplyPatch>,
    ) -> CallToolResult {
        self.answer(context, |call| commands::apply_patch(call, given)).await
    }

    /// Return more of a text that was cut. The note at the cut has the arguments.
    #[tool(annotations(read_only_hint = true))]
    async fn read_more(&self, context: Context, Parameters(given): Parameters<ReadMore>) -> CallToolResult {
        self.answer(context, move |call| call.texts.more(given.id, given.offset).map(said)).await
    }

    /// Run Python in the sandbox's lasting interpreter, where variables stay between calls. Returns its output, its last value, and plots as images. It has a working folder of its own, so use absolute paths.
    #[tool]
    async fn evaluate(&self, context: Context, Parameters(evaluate): Parameters<Evaluate>) -> CallToolResult {
        self.answer(context, |call| guest::evaluate(call, evaluate)).await
    }

    /// Return a text file, or a PNG or JPEG image.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(&self, context: Context, Parameters(file): Parameters<File>) -> CallToolResult {
        self.answer(context, |call| guest::read_file(call, file)).await
    }

    /// Create or replace a text file, and any folders that it needs.
    #[tool(annotations(idempotent_hint = true))]
    async fn write_file(&self, context: Context, Parameters(file): Parameters<WriteFile>) -> CallToolResult {
        self.answer(context, |call| guest::write_file(call, file)).await
    }

    /// List a folder.
    #[tool(annotations(read_only_hint = true))]
    async fn list_files(&self, context: Context, Parameters(folder): Parameters<File>) -> CallToolResult {
        self.answer(context, |call| guest::list_files(call, folder)).await
    }

    /// Keep a sandbox's whole state (memory, processes and files) to fork or roll back to, and return the checkpoint's id.
    #[tool(annotations(destructive_hint = false))]
    async fn checkpoint(&self, context: Context, Parameters(new): Parameters<Checkpoint>) -> CallToolResult {
        let mut options = CheckpointOptions::default();
        options.name = new.name;
        self.answer(context, move |call| {
            let sandbox = call.find(&new.sandbox)?;
            let id = call.session.client()?.checkpoint(&sandbox, &options)?.id;
            call.scope.add(&id)?;
            call.undo_if_cancelled(&[&id])?;
            Ok(said(id))
        })
        .await
    }

    /// Start independent copies of a sandbox or a checkpoint, and return their ids, one a line.
    #[tool(annotations(destructive_hint = false))]
    async fn fork(&self, context: Context, Parameters(given): Parameters<Fork>) -> CallToolResult {
        self.answer(context, move |call| {
            let source = call.find(&given.source)?;
            let children = call.session.client()?.fork(&source, given.count.unwrap_or(1))?;
            let ids = Vec::from_iter(children.iter().map(|child| child.id.as_str()));
            ids.iter().try_for_each(|id| call.scope.add(id))?;
            call.undo_if_cancelled(&ids)?;
            Ok(said(ids.join("\n")))
        })
        .await
    }

    /// Take a sandbox to a checkpoint. It keeps its id, and loses whatever no checkpoint has kept.
    #[tool(annotations(idempotent_hint = true))]
    async fn rollback(&self, context: Context, Parameters(given): Parameters<Rollback>) -> CallToolResult {
        self.answer(context, move |call| {
            let sandbox_id = call.find(&given.sandbox)?;
            let checkpoint_id = call.find(&given.checkpoint)?;
            let info = call.session.client()?.rollback(&sandbox_id, &checkpoint_id)?;
            let mounts =
                info.settings.mounts.iter().map(|it| format!("; the mount {} is left as it is", it.path));
            Ok(said(format!("{} is at {}{}", given.sandbox, given.checkpoint, String::from_iter(mounts))))
        })
        .await
    }

    /// List the files (A added, M changed, D removed) and processes that differ between two sandboxes or checkpoints.
    #[tool(annotations(read_only_hint = true))]
    async fn diff(&self, context: Context, Parameters(given): Parameters<Diff>) -> CallToolResult {
        self.answer(context, |call| search::diff(call, given)).await
    }

    /// Try several commands from one state, each in its own fork, and return what came of each. The source is not changed, and the forks are removed unless one is to be kept.
    #[tool(annotations(destructive_hint = false))]
    async fn each(&self, context: Context, Parameters(given): Parameters<Each>) -> CallToolResult {
        self.answer(context, |call| search::each(call, given)).await
    }

    /// Put labels or a score on a sandbox or a checkpoint, for `tree` to show.
    #[tool(annotations(destructive_hint = false, idempotent_hint = true))]
    async fn annotate(&self, context: Context, Parameters(given): Parameters<Annotate>) -> CallToolResult {
        self.answer(context, |call| search::annotate(call, given)).await
    }

    /// Show your sandboxes (●) and checkpoints (○), each below what it came from, with their scores and labels.
    #[tool(annotations(read_only_hint = true))]
    async fn tree(&self, context: Context, Parameters(given): Parameters<Tree>) -> CallToolResult {
        self.answer(context, |call| search::tree(call, given)).await
    }

    /// Delete a sandbox or a checkpoint for good. What was made from it stays.
    #[tool]
    async fn remove(&self, context: Context, Parameters(given): Parameters<Remove>) -> CallToolResult {
        self.answer(context, move |call| {
            call.scope.remove(&call.session, &call.find(&given.target)?)?;
            Ok(said("removed"))
        })
        .await
    }
}
