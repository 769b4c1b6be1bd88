//! The arguments of the calls on sandboxes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use super::check_name;
use crate::{
    Annotations, DEFAULT_TAG, DEFAULT_TEMPLATE, Result, Settings, Shape, format_size, split_template,
};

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
    /// Its score and output, and labels besides its sandbox's.
    pub annotations: Annotations,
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

/// A sandbox's new size. What is left out stays as it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GrowOptions {
    /// Rounded up to a multiple of 128 MiB.
    pub memory_bytes: Option<u64>,
    /// Rounded up to a multiple of 2 MiB.
    pub disk_bytes: Option<u64>,
}

impl GrowOptions {
    /// Linux adds memory in blocks of this size.
    const MEMORY_BLOCK: u64 = 128 << 20;

    pub(crate) fn applied_to(self, old: Shape) -> Result<Shape> {
        let memory_bytes = self.memory_bytes.unwrap_or(old.memory_bytes);
        let disk_bytes = self.disk_bytes.unwrap_or(old.disk_bytes);
        let mut new = Shape { memory_bytes, disk_bytes, ..old }.validated()?;
        for (what, old, new) in
            [("memory", old.memory_bytes, new.memory_bytes), ("disk", old.disk_bytes, new.disk_bytes)]
        {
            let [from, to] = [old, new].map(format_size);
            ensure!(new >= old, invalid!("its {what} cannot shrink from {from} to {to}"));
        }
        if new.memory_bytes > old.memory_bytes {
            new.memory_bytes = new.memory_bytes.next_multiple_of(Self::MEMORY_BLOCK);
        }
        Ok(new)
    }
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
    /// Labels to add to those, or with `null` to remove.
    pub labels: BTreeMap<String, Option<String>>,
    /// Boot the disk of the source, which must be a checkpoint, instead of going on with its memory.
    pub reboot: bool,
}
