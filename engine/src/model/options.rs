//! The arguments of the calls on sandboxes.

use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use super::check_name;
use crate::{DEFAULT_TAG, DEFAULT_TEMPLATE, Result, Settings, Shape, split_template};

/// The sandbox to make.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateOptions {
    /// `NAME[:TAG]`.
    #[default(DEFAULT_TEMPLATE.to_owned())]
    pub template: String,
    /// A name to use in place of its id.
    pub name: Option<String>,
    /// Its processors, memory and disk.
    pub shape: Shape,
    /// A vmlinux or bzImage to boot instead of Forkling's kernel.
    #[schema(value_type = Option<String>)]
    pub kernel: Option<PathBuf>,
    /// Its labels, variables, time-out and network rules.
    pub settings: Settings,
    /// The processor time that it and all its forks may use before they pause.
    pub cpu_budget_ms: Option<u64>,
}

impl CreateOptions {
    /// Refuses what is wrong whatever the home holds, and rounds the shape.
    pub fn validated(mut self) -> Result<Self> {
        if let (name, Some(DEFAULT_TAG)) = split_template(&self.template)? {
            self.template = name.to_owned();
        }
        if let Some(name) = &self.name {
            check_name(name)?;
        }
        self.settings.check()?;
        if let Some(kernel) = &self.kernel {
            check_kernel(kernel)?;
        }
        Ok(Self { shape: self.shape.validated()?, ..self })
    }
}

/// Succeeds if the file has the header of an x86-64 kernel.
pub fn check_kernel(path: &Path) -> Result<()> {
    let refuse = |cause: &dyn Display| invalid!("cannot boot {}: {cause}", path.display());
    // Opening a pipe would wait for its writer.
    ensure!(fs::metadata(path).map_err(|error| refuse(&error))?.is_file(), refuse(&"it is not a file"));
    forkling_vmm::check_kernel(&File::open(path).map_err(|error| refuse(&error))?)
        .map_err(|error| refuse(&error))
}

/// How to take a checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CheckpointOptions {
    /// A name to use in place of its id.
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

/// How to pause.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PauseOptions {
    /// Keep only the disk, so that a resume boots anew.
    pub files_only: bool,
}

/// How to resume.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// Boot the sandbox's newest disk, and keep its memory as a checkpoint.
    pub reboot: bool,
}

/// How to fork.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ForkOptions {
    /// How many children to make.
    #[default(1)]
    pub count: usize,
    /// For each child, instead of those that it would inherit.
    pub settings: Option<Settings>,
    /// Boot the disk of the source, which must be a checkpoint, instead of going on with its memory.
    pub reboot: bool,
}
