//! The tools' arguments.

use std::collections::BTreeMap;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

macro_rules! arguments {
    ($($item:item)*) => {$(
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        $item
    )*};
}

arguments! {
    pub struct Create {
        pub name: Option<String>,
        /// By default Debian with Python, pandas, matplotlib and git.
        pub template: Option<String>,
    }

    pub struct Run {
        /// A sandbox's id or name.
        pub sandbox: String,
        pub command: String,
        /// By default the template's working folder, or else /root.
        pub workdir: Option<String>,
        /// Kill it after this long; 300 by default, and never in the background.
        pub timeout_seconds: Option<u32>,
        /// Return its pid at once, and leave it running.
        #[serde(default)]
        pub background: bool,
    }

    pub struct Wait {
        /// A sandbox's id or name.
        pub sandbox: String,
        pub pid: u32,
        /// Return after this long even if it still runs; 30 by default.
        pub seconds: Option<u32>,
    }

    pub struct Kill {
        /// A sandbox's id or name.
        pub sandbox: String,
        pub pid: u32,
    }

    pub struct ApplyPatch {
        /// A sandbox's id or name.
        pub sandbox: String,
        /// The absolute path of the folder where the patch's paths start.
        pub folder: String,
        /// A unified diff, with a/ and b/ before its paths. The line counts of its hunks may be wrong.
        pub patch: String,
    }

    pub struct ReadMore {
        /// From the note.
        pub id: u64,
        /// In bytes, from the start of the whole text.
        #[serde(default)]
        pub offset: usize,
    }

    pub struct Each {
        /// The id or name of a sandbox or a checkpoint.
        pub source: String,
        /// Shell commands, one for each fork.
        pub commands: Vec<String>,
        pub workdir: Option<String>,
        /// Run after each command that succeeds. The last line that it prints is the score; higher is better.
        pub score: Option<String>,
        /// Keep the fork with the highest score.
        #[serde(default)]
        pub keep_best: bool,
        /// Keep the fork of the first command that succeeds, and give up on those after it.
        #[serde(default)]
        pub keep_first: bool,
        /// List the files that each command changed under these absolute paths.
        #[serde(default)]
        pub paths: Vec<String>,
        /// Kill each command after this long; 300 by default.
        pub timeout_seconds: Option<u32>,
    }

    pub struct Annotate {
        /// The id or name of a sandbox or a checkpoint.
        pub target: String,
        /// Labels to set, or with null to remove.
        #[serde(default)]
        pub labels: BTreeMap<String, Option<String>>,
        /// Higher is better.
        pub score: Option<f64>,
    }

    pub struct Tree {
        /// Only what descends from this sandbox or checkpoint.
        pub root: Option<String>,
        /// Only those with all these labels, each NAME=VALUE or NAME, and their ancestors.
        #[serde(default)]
        pub labels: Vec<String>,
        pub min_score: Option<f64>,
        /// Only so many, with the highest scores.
        pub best: Option<usize>,
    }

    pub struct Evaluate {
        /// A sandbox's id or name.
        pub sandbox: String,
        pub code: String,
        /// Interrupt it after this long; 300 by default.
        pub timeout_seconds: Option<u32>,
    }

    pub struct File {
        /// A sandbox's id or name.
        pub sandbox: String,
        /// Absolute, or from the folder where `run` starts.
        pub path: String,
    }

    pub struct WriteFile {
        /// A sandbox's id or name.
        pub sandbox: String,
        /// Absolute, or from the folder where `run` starts.
        pub path: String,
        pub content: String,
    }

    pub struct Checkpoint {
        /// A sandbox's id or name.
        pub sandbox: String,
        pub name: Option<String>,
    }

    pub struct Fork {
        /// The id or name of a sandbox or a checkpoint.
        pub source: String,
        /// 1 by default.
        pub count: Option<usize>,
    }

    pub struct Rollback {
        /// A sandbox's id or name.
        pub sandbox: String,
        /// A checkpoint's id or name.
        pub checkpoint: String,
    }

    pub struct Diff {
        /// The id or name of a sandbox or a checkpoint.
        pub from: String,
        /// The id or name of a sandbox or a checkpoint.
        pub to: String,
        /// Look only at these absolute paths, which is quicker.
        #[serde(default)]
        pub paths: Vec<String>,
        /// Add unified diffs of text files.
        #[serde(default)]
        pub patches: bool,
        /// Patterns to leave out, as in a .gitignore.
        #[serde(default)]
        pub exclude: Vec<String>,
        /// Leave out what Git ignores.
        #[serde(default)]
        pub gitignore: bool,
        /// Give paths from the one folder in `paths`. With `patches`, the answer is a patch for `apply_patch`.
        #[serde(default)]
        pub relative: bool,
    }

    pub struct Remove {
        /// The id or name of a sandbox or a checkpoint.
        pub target: String,
    }
}
