//! Chooses between this machine's KVM and the emulated host.

use std::env;

use forkling_emulator::SLOWDOWN;
use forkling_engine::{Error, ErrorKind, KvmAbility, Result, parse_size, try_kvm};
use serde::{Deserialize, Serialize};

/// Where a daemon runs its guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostKind {
    /// On this machine's KVM.
    Native,
    /// Inside QEMU, on a processor in software.
    Emulated,
}

impl HostKind {
    /// Its name in `FORKLING_HOST`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Emulated => "emulated",
        }
    }

    /// What `FORKLING_HOST` insists on, if anything.
    pub fn from_env() -> Result<Option<Self>> {
        let name = env::var_os("FORKLING_HOST").unwrap_or_default();
        let name = name.to_string_lossy().trim().to_lowercase();
        let kind = [Self::Native, Self::Emulated].into_iter().find(|kind| kind.as_str() == name);
        let unknown = format!("FORKLING_HOST is {name:?}; use auto, native or emulated");
        ensure!(kind.is_some() || matches!(&*name, "" | "auto"), Error::new(ErrorKind::Invalid, unknown));
        Ok(kind)
    }
}

/// A choice of host.
#[derive(Clone, Debug)]
pub struct Host {
    /// The host that was chosen.
    pub kind: HostKind,
    /// Why, in words for a user.
    pub reason: String,
}

impl Host {
    /// Obeys `FORKLING_HOST`, or else tries KVM.
    pub fn choose() -> Result<Self> {
        let (kind, reason) = match HostKind::from_env()? {
            Some(kind) => (kind, format!("FORKLING_HOST is {}", kind.as_str())),
            None => match try_kvm() {
                KvmAbility::Linux => (HostKind::Native, "/dev/kvm runs kernel code".to_owned()),
                KvmAbility::UserModeOnly(why) | KvmAbility::Unusable(why) => (HostKind::Emulated, why),
            },
        };
        Ok(Self { kind, reason })
    }

    /// The one line that tells a user of the emulated host why, and what it costs.
    pub fn notice(&self) -> Option<String> {
        (self.kind == HostKind::Emulated)
            .then(|| format!("using the emulated host (QEMU), where guests run {SLOWDOWN}: {}", self.reason))
    }

    /// `FORKLING_EMULATED_MEMORY`, or half of this machine's memory within 2 to 32 GiB.
    pub fn emulated_memory() -> Result<u64> {
        if let Ok(size) = env::var("FORKLING_EMULATED_MEMORY") {
            return parse_size(&size)
                .map_err(|error| Error::new(error.kind(), format!("FORKLING_EMULATED_MEMORY: {error}")));
        }
        let info = rustix::system::sysinfo();
        Ok((info.totalram * u64::from(info.mem_unit) / 2).clamp(2 << 30, 32 << 30))
    }
}
