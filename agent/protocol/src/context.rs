//! The messages about contexts: lasting interpreters, each of one language.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most bytes of JSON in one result, over all its `DATA` frames. The runners agree.
pub const MAX_RESULT: usize = 32 << 20;

/// The most contexts in a guest, besides each language's default one.
pub const MAX_CONTEXTS: usize = 256;

/// What a context's cells are written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    /// Python 3.
    Python,
    /// JavaScript, on Node.
    Javascript,
    /// Bash.
    Bash,
    /// TypeScript, which esbuild turns into JavaScript.
    Typescript,
    /// R.
    R,
    /// Java, on JShell.
    Java,
}

impl Language {
    /// Every language.
    pub const ALL: [Self; 6] =
        [Self::Python, Self::Javascript, Self::Bash, Self::Typescript, Self::R, Self::Java];

    /// The id of the context that needs no creating, and cannot be removed.
    pub fn default_context(self) -> &'static str {
        match self {
            Self::Python => "default",
            Self::Javascript => "default-javascript",
            Self::Bash => "default-bash",
            Self::Typescript => "default-typescript",
            Self::R => "default-r",
            Self::Java => "default-java",
        }
    }
}

/// An operation on the guest's contexts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContextOperation {
    /// Answered by `Context` once the interpreter is ready. `cwd` is relative to the default contexts' folder.
    Create {
        /// What its cells are written in.
        language: Language,
        /// Where its interpreter starts.
        cwd: Option<String>,
    },
    /// Answered by one `Context` for each, the default ones first and then the oldest, and by `Done`.
    List,
    /// Kills the interpreter. Answered by `Context` once a new one is ready.
    Restart {
        /// The context's id.
        id: String,
    },
    /// Answered by `Done`.
    Remove {
        /// The context's id.
        id: String,
    },
    /// One that this version does not know.
    #[serde(other)]
    Unknown,
}

/// Describes a context.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContextInfo {
    /// Its name in requests.
    pub id: String,
    /// What its cells are written in.
    pub language: Language,
    /// Where its interpreter starts.
    pub cwd: String,
}

/// Makes an evaluation a notebook's cell. Its context must exist, its answer opens with `Began`, and its
/// value and all that it displays come as results: each a JSON object in `DATA` frames, closed by `END`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notebook {
    /// Set once in each interpreter, so that code may change them for good.
    pub sandbox_env: BTreeMap<String, String>,
    /// Set while this cell runs.
    pub env: BTreeMap<String, String>,
}

/// A cell to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Eval {
    /// Its source.
    pub code: String,
    /// Each context is an interpreter of its own; by default the one named `default`.
    pub context: Option<String>,
    /// Chosen by the caller, to aim an `Interrupt` at this evaluation even while it waits its turn.
    /// It must be new each time, since an `Interrupt` also holds for an evaluation that has yet to arrive.
    pub id: Option<u64>,
    /// Present for a notebook's cell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notebook: Option<Notebook>,
    /// For a cell that is no notebook's, as [`Notebook::sandbox_env`].
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sandbox_env: BTreeMap<String, String>,
}

impl Eval {
    /// The sandbox's variables.
    pub fn lasting_env(&self) -> &BTreeMap<String, String> {
        self.notebook.as_ref().map_or(&self.sandbox_env, |notebook| &notebook.sandbox_env)
    }
}

/// How a cell ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evaluation {
    /// The text of the last expression's value, unless that was `None`.
    pub value: Option<String>,
    /// What it raised.
    pub error: Option<Exception>,
}

/// An error that a cell raised.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exception {
    /// Its type, such as `ValueError`.
    pub name: String,
    /// Its message.
    pub value: String,
    /// As Python prints it, name and value included.
    pub traceback: String,
}
