//! What callers pass in and get back. These are also the JSON of the API and of `--json`.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::guest::random_bytes;
use crate::{DEFAULT_TAG, DEFAULT_TEMPLATE, Error, Result, Settings, Shape, split_template};

const MAX_NAME: usize = 63;

/// Twenty lower-case letters and digits, so that it can be part of a host name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SandboxId(pub(crate) String);

impl SandboxId {
    pub(crate) fn random() -> Self {
        const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
        Self(random_bytes::<20>().iter().map(|byte| char::from(DIGITS[usize::from(byte % 32)])).collect())
    }

    pub(crate) fn is_one(text: &str) -> bool {
        text.len() == 20 && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    Running,
    Paused,
    /// The guest powered off or panicked.
    Exited,
    /// Its worker or daemon died.
    Interrupted,
}

impl State {
    pub(crate) const ALL: [Self; 4] = [Self::Running, Self::Paused, Self::Exited, Self::Interrupted];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Exited => "exited",
            Self::Interrupted => "interrupted",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateOptions {
    /// `NAME[:TAG]`.
    pub template: String,
    pub name: Option<String>,
    pub shape: Shape,
    /// A vmlinux or bzImage to boot instead of Forkling's kernel.
    pub kernel: Option<PathBuf>,
    pub settings: Settings,
    /// The processor time that it and all its forks may use before they pause.
    pub cpu_budget_ms: Option<u64>,
}

impl Default for CreateOptions {
    fn default() -> Self {
        Self {
            template: DEFAULT_TEMPLATE.to_owned(),
            name: None,
            shape: Shape::default(),
            kernel: None,
            settings: Settings::default(),
            cpu_budget_ms: None,
        }
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        && name.len() <= MAX_NAME;
    allowed.then_some(()).ok_or_else(|| {
        Error::invalid(format!(
            "{name:?} cannot be a name: use up to {MAX_NAME} letters, digits, '.', '_' and '-', \
             starting with a letter or digit"
        ))
    })
}

impl CreateOptions {
    /// Refuses what is wrong whatever the home holds, and rounds the shape.
    pub fn validated(mut self) -> Result<Self> {
        if let (name, Some(DEFAULT_TAG)) = split_template(&self.template)? {
            self.template = name.to_owned();
        }
        self.name.as_deref().map(check_name).transpose()?;
        self.settings.check()?;
        self.kernel.as_deref().map(crate::check_kernel).transpose()?;
        Ok(Self { shape: self.shape.validated()?, ..self })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    pub id: SandboxId,
    pub name: Option<String>,
    pub state: State,
    /// Why it exited, was interrupted, or paused by itself. This may quote the guest.
    pub reason: Option<String>,
    pub template: String,
    pub shape: Shape,
    /// The sandbox it was forked from, which may be gone.
    pub parent: Option<SandboxId>,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// Its last durable state: where a paused sandbox is, and what an interrupted one goes back to.
    pub checkpoint: DurablePoint,
    /// Whether the store's bucket has that checkpoint too.
    #[serde(default)]
    pub in_bucket: bool,
    /// The other daemon on the bucket that is running it.
    #[serde(default)]
    pub daemon: Option<String>,
    pub settings: Arc<Settings>,
    /// When its retention ends, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
    /// Only from [`Engine::inspect`](crate::Engine::inspect), and only while it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<WorkerInfo>,
    /// Only from a resume that had to choose between a newer disk and the memory: the checkpoint that keeps the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_side: Option<Box<CheckpointInfo>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DurablePoint {
    pub id: String,
    /// RFC 3339, in UTC.
    pub sealed_at: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CheckpointOptions {
    pub name: Option<String>,
    /// Return only once the checkpoint is durable.
    pub wait: bool,
    /// Keep only the disk, so that its forks boot anew.
    pub files_only: bool,
    /// Take the name from the checkpoint that has it, which is removed once this one is durable. Implies `wait`.
    pub replace: bool,
    /// Remove it this long after it is sealed.
    pub expire_after_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PauseOptions {
    /// Keep only the disk, so that a resume boots anew.
    pub files_only: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// Boot the sandbox's newest disk, and keep its memory as a checkpoint.
    pub reboot: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ForkOptions {
    pub count: usize,
    /// For each child, instead of those that it would inherit.
    pub settings: Option<Settings>,
}

impl Default for ForkOptions {
    fn default() -> Self {
        Self { count: 1, settings: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckpointInfo {
    pub id: String,
    pub name: Option<String>,
    /// The sandbox it was taken of, which may be gone.
    pub sandbox: SandboxId,
    pub template: String,
    pub shape: Shape,
    /// RFC 3339, in UTC.
    pub sealed_at: String,
    /// Whether it would survive a power cut.
    pub durable: bool,
    /// Whether the store's bucket has it too.
    #[serde(default)]
    pub in_bucket: bool,
    /// What its forks inherit.
    pub settings: Arc<Settings>,
    /// When it will be removed, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
}

impl CheckpointInfo {
    pub fn state(&self) -> &'static str {
        if self.durable { "durable" } else { "sealed" }
    }
}

/// Counts are of 4 KiB pages of memory, since the sandbox last started.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// On the emulated host, a process inside it.
    pub pid: i32,
    /// Whether pages arrive when first touched, rather than before the guest starts.
    pub lazy: bool,
    /// Page faults that the daemon answered.
    pub faults: u64,
    /// Pages read from the store for this sandbox.
    pub fetched_pages: u64,
    /// The pages of its latest checkpoint that are not zeros.
    pub stored_pages: u64,
    /// Pages that it shares with no other sandbox.
    pub private_pages: u64,
    /// Why its guest is waiting for a page, while the store fails.
    #[serde(default)]
    pub waiting: Option<String>,
}
