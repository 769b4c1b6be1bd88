//! What is stored of a built template besides its checkpoints. Its JSON is part of the stored formats.

use std::collections::BTreeMap;

use forkling_sources::Config;
use serde::{Deserialize, Serialize};

use crate::Shape;

/// All that a build keeps besides its checkpoints.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blueprint {
    pub shape: Shape,
    /// What a template that is built on this one inherits.
    pub config: Config,
    pub launch: Launch,
}

/// What happens between a template's boot and its seal.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Launch {
    /// The default template whose Python is loaded first.
    pub warm_up: Option<String>,
    /// A program and its arguments, or empty.
    pub start: Vec<String>,
    pub ready: Vec<String>,
    pub ready_seconds: Option<u64>,
    /// The variables that steps have set. Later steps and these two commands get them; the disk does not.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}
