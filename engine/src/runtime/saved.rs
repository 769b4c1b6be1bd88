//! The engine's part of a checkpoint's state, and what a checkpoint is of.

use std::sync::Arc;

use forkling_snapshot::{Checkpoint, Image, Store};
use forkling_vmm::{MachineState, Section, Sections};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, SandboxId};

const SECTION: &str = "sandbox";
/// Stands in place of the machine's sections where only the disk was kept.
const FILES_ONLY: &str = "files-only";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    /// Whose identity the guest's memory holds. A template's is nobody's.
    pub owner: Option<SandboxId>,
    pub has_agent: bool,
}

impl Saved {
    /// A checkpoint's state. Without a machine, the checkpoint boots its disk.
    pub fn encode(&self, machine: Option<MachineState>) -> Vec<u8> {
        let files_only = || vec![Section::encode(FILES_ONLY, VERSION, &())];
        let mut sections = machine.map_or_else(files_only, MachineState::into_sections);
        sections.push(Section::encode(SECTION, VERSION, self));
        postcard::to_stdvec(&sections).expect("plain data always encodes")
    }

    /// The reverse. The machine is as it was saved, and may not suit this host.
    pub fn decode(state: &[u8]) -> Result<(Self, Option<MachineState>)> {
        let sections: Vec<Section> = postcard::from_bytes(state)
            .map_err(|error| failed!("the checkpoint's state cannot be read: {error}"))?;
        let is_files_only = sections.iter().any(|section| section.name == FILES_ONLY);
        let mut sections = Sections::new(sections);
        let saved = sections.take(SECTION, VERSION).map_err(Error::failed)?;
        if is_files_only {
            return sections.take(FILES_ONLY, VERSION).map(|()| (saved, None)).map_err(Error::failed);
        }
        Ok((saved, Some(MachineState::from_sections(sections)?)))
    }
}

/// A checkpoint that boots on `disk`: Linux, or without an agent the probe.
pub(crate) fn files_only(store: &Store, disk: Image, has_agent: bool) -> Arc<Checkpoint> {
    store.checkpoint(Image::zeros(0), disk, Saved { owner: None, has_agent }.encode(None))
}
