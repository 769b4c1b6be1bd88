//! What a machine is made of, and its saved state.

use std::ops::Range;

use forkling_devices::{Section, Sections};
use forkling_snapshot::WINDOW_SIZE;
use serde::{Deserialize, Serialize};

use crate::cpu::CpuModel;
use crate::{Error, Result, layout};

const SECTION: &str = "machine";
const VERSION: u32 = 1;

/// All that is fixed when a worker is made. Workers of equal specs can stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineSpec {
    pub(crate) vcpus: u8,
    pub(crate) memory: u64,
    pub(crate) cpu: CpuModel,
}

impl MachineSpec {
    /// The most vCPUs that a guest can have.
    pub const MAX_VCPUS: u8 = 32;
    /// The least memory that a guest can have, in bytes.
    pub const MIN_MEMORY: u64 = 128 << 20;
    /// The most memory that a guest can have, in bytes.
    pub const MAX_MEMORY: u64 = 64 << 30;

    /// The number of vCPUs, from 1 to [`Self::MAX_VCPUS`].
    pub fn vcpus(&self) -> u8 {
        self.vcpus
    }

    /// The guest's RAM in bytes, a multiple of 2 MiB.
    pub fn memory(&self) -> u64 {
        self.memory
    }

    /// The guest's physical addresses of that RAM.
    pub fn memory_ranges(&self) -> Vec<Range<u64>> {
        layout::ram_regions(self.memory)
            .map(|region| region.address.0..region.address.0 + region.len)
            .collect()
    }

    pub(crate) fn validated(self) -> Result<Self> {
        let Self { vcpus, memory, cpu: _ } = self;
        let fits = (1..=Self::MAX_VCPUS).contains(&vcpus)
            && (Self::MIN_MEMORY..=Self::MAX_MEMORY).contains(&memory)
            && memory.is_multiple_of(WINDOW_SIZE as u64);
        ensure!(fits, Error::InvalidState(format!("{vcpus} vCPUs and {memory} bytes of memory")));
        Ok(self)
    }
}

/// Everything about a stopped machine but the contents of its memory and disk.
#[derive(Clone, Debug)]
pub struct MachineState {
    /// The machine that it was saved on. [`Launcher::adopt`](crate::Launcher::adopt) fits it to this host.
    pub spec: MachineSpec,
    pub(crate) sections: Vec<Section>,
}

impl MachineState {
    /// The same state in a machine with more RAM, of which its guest has yet to be told.
    pub fn with_memory(self, bytes: u64) -> Result<Self> {
        let spec = MachineSpec { memory: bytes.max(self.spec.memory), ..self.spec }.validated()?;
        Ok(Self { spec, ..self })
    }

    /// The state in the form in which it is stored, with the spec as one more section.
    pub fn into_sections(self) -> Vec<Section> {
        let Self { spec, mut sections } = self;
        sections.push(Section::encode(SECTION, VERSION, &spec));
        sections
    }

    /// Reads what [`Self::into_sections`] gave, and checks the spec. The worker checks the other sections
    /// when it restores them.
    pub fn from_sections(mut sections: Sections) -> Result<Self> {
        let spec = sections.take::<MachineSpec>(SECTION, VERSION)?.validated()?;
        Ok(Self { spec, sections: sections.into_rest() })
    }
}
