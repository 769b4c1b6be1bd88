//! An engine's settings.

use std::path::PathBuf;

use crate::{Baseline, Cache, Egress, Home, Route, room};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub home: Home,
    pub cache: Cache,
    /// Whether to page guests in on demand where the host allows it. On by default.
    pub lazy: bool,
    /// The RAM that layers may take up before paused sandboxes lose theirs. By default a quarter of the host's.
    pub layer_cache_bytes: u64,
    /// No guest starts while the host has less memory available. By default a twentieth of it, and at least 128 MiB.
    pub memory_reserve_bytes: u64,
    /// Gives guests that boot only these features, so that they can resume on other processors.
    pub cpu_baseline: Option<Baseline>,
    /// Workers kept ready for each recently used shape.
    pub spare_workers: usize,
    /// The program that workers run. By default this one.
    pub worker_program: PathBuf,
    /// Where sandboxes may connect to. By default nowhere.
    pub egress: Egress,
    /// A port of this machine that no sandbox may reach, whatever `egress` says: the one that controls the engine.
    pub control_port: Option<u16>,
    #[doc(hidden)]
    pub route: Route,
}

impl Config {
    pub fn new(home: Home, cache: Cache) -> Self {
        let memory = room::total_memory();
        Self {
            home,
            cache,
            lazy: true,
            layer_cache_bytes: memory / 4,
            memory_reserve_bytes: (memory / 20).max(128 << 20),
            cpu_baseline: None,
            spare_workers: 2,
            worker_program: "/proc/self/exe".into(),
            egress: Egress::default(),
            control_port: None,
            route: Route::Direct,
        }
    }
}
