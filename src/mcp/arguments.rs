//! The tools' arguments.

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
        /// Kill it after this long; 300 by default.
        pub timeout_seconds: Option<u32>,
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
    }

    pub struct Remove {
        /// The id or name of a sandbox or a checkpoint.
        pub target: String,
    }
}
