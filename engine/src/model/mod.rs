//! The plain data that callers pass in and get back. It is also the JSON of the API and of `--json`.

#[macro_use]
mod error;
mod annotations;
mod events;
mod info;
mod names;
mod options;
mod project;
mod reports;
mod secrets;
mod settings;
mod shape;
mod volumes;

pub use annotations::Annotations;
pub(crate) use annotations::has_label;
pub use error::{Error, ErrorKind, Result};
pub(crate) use events::{Cause, CauseGuard};
pub use events::{EventInfo, EventOptions, WebhookInfo, WebhookOptions};
pub use info::{
    CheckpointInfo, DurablePoint, SandboxInfo, SandboxUsage, State, TagInfo, TemplateInfo, WorkerInfo,
};
pub use names::{
    DEFAULT_TAG, DEFAULT_TEMPLATE, PROBE_TEMPLATE, SandboxId, is_built_in, is_reserved, split_template,
};
pub(crate) use names::{check_name, image_of};
pub use options::{
    CheckpointOptions, CreateOptions, ForkOptions, GrowOptions, PauseOptions, ResumeOptions, check_kernel,
};
pub use project::{KeyInfo, KeyOptions, NewKey, Project, ProjectInfo, Quota, ReportOptions, ReportRow, Role};
pub use reports::{
    Caches, Collection, CpuBudget, Damage, Holder, HolderKind, HolderUsage, Stats, TreeNode, Usage,
    Verification,
};
pub use secrets::{SecretInfo, SecretOptions};
pub(crate) use settings::LEAST_IDLE_TIME;
pub use settings::{Lifetime, OnTimeout, Settings, Traffic};
pub use shape::{Shape, format_size, parse_size};
pub use volumes::{HostFolder, Mount, VolumeInfo, VolumeOptions};
