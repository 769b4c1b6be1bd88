//! An engine's settings.

use std::path::PathBuf;
use std::time::Duration;

use crate::host::memory;
use crate::{Baseline, Cache, Egress, FleetConfig, Home, HostFolder, HostTaskRunner, Route, StoreAddress};

/// What an engine is opened with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where its sandboxes are kept.
    pub home: Home,
    /// Where the kernel and the default disks are.
    pub cache: Cache,
    /// Whether to page guests in on demand where the host allows it. On by default.
    pub lazy: bool,
    /// The RAM that layers may take up before paused sandboxes lose theirs. By default a quarter of the host's.
    pub layer_cache_bytes: u64,
    /// The RAM that kept workers and standbys may take up. By default an eighth of the host's.
    pub warm_cache_bytes: u64,
    /// No guest starts while the host has less memory available. By default a twentieth of it, and at least 128 MiB.
    pub memory_reserve_bytes: u64,
    /// How long a guest must have been quiet before its recovery point is saved. By default 4 seconds. With `None`,
    /// only a pause or a checkpoint saves its memory.
    pub recovery_delay: Option<Duration>,
    /// Gives guests that boot only these features, so that they can resume on other processors.
    pub cpu_baseline: Option<Baseline>,
    /// A bucket to keep everything in, and to share with other engines. The home is then a cache of it.
    pub store: Option<StoreAddress>,
    /// Makes the engines on that bucket one service. The daemon sets this.
    #[doc(hidden)]
    pub fleet: Option<FleetConfig>,
    /// With a store, the disk that the home's copies of its layers may take up. By default 32 GiB.
    pub disk_cache_bytes: u64,
    /// Workers kept ready for each recently used shape.
    pub spare_workers: usize,
    /// The program that workers run. By default this one.
    pub worker_program: PathBuf,
    /// Pulls images and builds disks, for an engine that cannot do so itself.
    #[doc(hidden)]
    pub host_task_runner: Option<HostTaskRunner>,
    /// Where sandboxes may connect to. By default nowhere.
    pub egress: Egress,
    /// The folders of this machine that sandboxes may mount. By default none.
    pub folders: Vec<HostFolder>,
    /// The addresses that webhooks may reach besides public ones. By default none.
    pub webhook_targets: Egress,
    /// A port of this machine that no sandbox may reach, whatever `egress` says: the one that controls the engine.
    pub control_port: Option<u16>,
    #[doc(hidden)]
    pub route: Route,
}

impl Config {
    /// The default settings for that home and cache.
    pub fn new(home: Home, cache: Cache) -> Self {
        let memory = memory::total();
        Self {
            home,
            cache,
            lazy: true,
            layer_cache_bytes: memory / 4,
            warm_cache_bytes: memory / 8,
            memory_reserve_bytes: (memory / 20).max(128 << 20),
            recovery_delay: Some(Duration::from_secs(4)),
            cpu_baseline: None,
            store: None,
            fleet: None,
            disk_cache_bytes: 32 << 30,
            spare_workers: 2,
            worker_program: "/proc/self/exe".into(),
            host_task_runner: None,
            egress: Egress::default(),
            folders: Vec::new(),
            webhook_targets: Egress::default(),
            control_port: None,
            route: Route::Direct,
        }
    }
}
