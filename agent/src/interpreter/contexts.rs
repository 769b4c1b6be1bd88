//! Finds contexts by their ids, and serves the requests about them.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forkling_protocol::{ContextInfo, ContextOperation, Eval, Language, MAX_CONTEXTS, Reply};
use parking_lot::{Mutex, MutexGuard};

use super::context::{self, Context, Job};
use super::runner::{self, Env};
use crate::answer::{Connection, Result, reply, unsupported};
use crate::child::Children;

/// Where contexts work unless told otherwise: the first of these that the guest has.
const FOLDERS: [&str; 2] = ["/home/user", "/root"];

/// How many interrupts that found no cell are remembered.
const MAX_UNMATCHED: usize = 256;

pub struct Contexts {
    children: &'static Children,
    /// The oldest first.
    all: Mutex<Vec<Arc<Context>>>,
    created: AtomicU64,
    /// The ids of interrupts that found no cell, oldest first. An interrupt can overtake its cell, which
    /// comes on another connection. Held while a cell is queued or looked for, so that one finds the other.
    unmatched: Mutex<VecDeque<u64>>,
}

impl Contexts {
    pub fn new(children: &'static Children) -> Self {
        Self { children, all: Mutex::default(), created: AtomicU64::new(0), unmatched: Mutex::default() }
    }

    /// Queues a cell without blocking. Its context's thread answers the connection.
    pub fn submit(&self, connection: Connection, eval: Eval) -> Result<()> {
        let id = eval.context.as_deref().unwrap_or(Language::Python.default_context());
        let context = self.find(id, eval.notebook.is_none().then_some(Language::Python))?;
        let no_env = Env::new();
        let env = eval.notebook.as_ref().map_or(&no_env, |notebook| &notebook.env);
        runner::check(context.info.language, &eval.code, env)?;
        let unmatched = self.unmatched.lock();
        if eval.id.is_some_and(|id| unmatched.contains(&id)) {
            return reply(&connection, &context::withdrawn());
        }
        context.queue(connection, Job::Cell(eval))
    }

    pub fn manage(&self, connection: &Connection, operation: ContextOperation, env: Env) -> Result<()> {
        match operation {
            ContextOperation::Create { language, cwd } => {
                let folder = Path::new(default_folder());
                let cwd = cwd.map_or(folder.to_owned(), |cwd| folder.join(cwd)).display().to_string();
                let id = format!("context-{}", self.created.fetch_add(1, Ordering::Relaxed) + 1);
                let context = self.add(&mut self.open(), ContextInfo { id, language, cwd })?;
                context.queue(connection.clone(), Job::Start { env, is_first: true })
            }
            ContextOperation::List => {
                self.list(&env).into_iter().try_for_each(|info| reply(connection, &Reply::Context(info)))?;
                reply(connection, &Reply::Done)
            }
            ContextOperation::Restart { id } => {
                let context = self.find(&id, None)?;
                context.stop_interpreter();
                context.queue(connection.clone(), Job::Start { env, is_first: false })
            }
            ContextOperation::Remove { id } => {
                let is_default = default_language(&id).is_some();
                ensure!(!is_default, Invalid, "a default context cannot be removed; restart it instead");
                self.find(&id, None)?.close();
                reply(connection, &Reply::Done)
            }
            ContextOperation::Unknown => Err(unsupported()),
        }
    }

    /// Those that have not been closed.
    fn open(&self) -> MutexGuard<'_, Vec<Arc<Context>>> {
        let mut all = self.all.lock();
        all.retain(|context| !context.is_closed());
        all
    }

    pub fn reseed(&self) {
        self.all.lock().iter().for_each(|context| context.reseed());
    }

    pub fn interrupt(&self, context: Option<&str>, id: Option<u64>) {
        let name = context.unwrap_or(Language::Python.default_context());
        let mut unmatched = self.unmatched.lock();
        let context = self.open().iter().find(|context| context.info.id == name).cloned();
        if context.is_some_and(|context| context.interrupt(id)) {
            return;
        }
        unmatched.extend(id);
        if unmatched.len() > MAX_UNMATCHED {
            unmatched.pop_front();
        }
    }

    /// A default context comes to be when it is first asked for, as does any other that has a `fallback`.
    fn find(&self, id: &str, fallback: Option<Language>) -> Result<Arc<Context>> {
        let mut all = self.open();
        if let Some(context) = all.iter().find(|context| context.info.id == id) {
            return Ok(context.clone());
        }
        let language = default_language(id).or(fallback).ok_or_else(|| context::missing(id))?;
        self.add(&mut all, in_default_folder(id, language))
    }

    fn add(&self, all: &mut Vec<Arc<Context>>, info: ContextInfo) -> Result<Arc<Context>> {
        let has_room = default_language(&info.id).is_some() || created(all).count() < MAX_CONTEXTS;
        ensure!(has_room, Invalid, "a sandbox may have {MAX_CONTEXTS} contexts; remove one first");
        let context = Context::open(self.children, info)?;
        all.push(context.clone());
        Ok(context)
    }

    fn list(&self, env: &Env) -> Vec<ContextInfo> {
        let installed = Language::ALL.into_iter().filter(|language| runner::find(*language, env).is_ok());
        let defaults = installed.map(|language| in_default_folder(language.default_context(), language));
        let mut infos = Vec::from_iter(defaults);
        infos.extend(created(&self.open()).cloned());
        infos
    }
}

fn in_default_folder(id: &str, language: Language) -> ContextInfo {
    ContextInfo { id: id.to_owned(), language, cwd: default_folder().to_owned() }
}

fn default_language(id: &str) -> Option<Language> {
    Language::ALL.into_iter().find(|language| language.default_context() == id)
}

fn default_folder() -> &'static str {
    FOLDERS.into_iter().find(|folder| Path::new(folder).is_dir()).unwrap_or("/")
}

fn created(all: &[Arc<Context>]) -> impl Iterator<Item = &ContextInfo> {
    all.iter().map(|context| &context.info).filter(|info| default_language(&info.id).is_none())
}
