//! Times one sample, and gathers the phases that the engine reports meanwhile.

use std::collections::{BTreeMap, HashMap};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// What the host's clock measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clock {
    /// Real time.
    Wall,
    /// A nanosecond for each instruction, as the emulated host can count.
    Counted,
}

impl Clock {
    /// What a millisecond of this clock is called: `ms`, or `Minstr` for a million instructions.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Wall => "ms",
            Self::Counted => "Minstr",
        }
    }
}

pub type Phases = BTreeMap<&'static str, Duration>;

static PHASES: Mutex<Phases> = Mutex::new(BTreeMap::new());

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub total: Duration,
    pub phases: Phases,
}

/// Time spent in a phase of this name is left out of the sample.
pub const UNCOUNTED: &str = "uncounted";

/// Runs `work` as a named part of the current sample.
pub fn phase<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *PHASES.lock().entry(name).or_default() += start.elapsed();
    result
}

pub fn sample<T>(work: impl FnOnce() -> Result<T>) -> Result<(Sample, T)> {
    PHASES.lock().clear();
    let start = Instant::now();
    let result = work()?;
    let elapsed = start.elapsed();
    let mut phases = std::mem::take(&mut *PHASES.lock());
    Ok((Sample { total: elapsed - phases.remove(UNCOUNTED).unwrap_or_default(), phases }, result))
}

/// The engine marks its phases as tracing spans. This adds up each one's lifetime.
#[derive(Default)]
struct Listener {
    next: AtomicU64,
    open: Mutex<HashMap<u64, (&'static str, Instant)>>,
}

pub fn listen_for_phases() {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(|| drop(tracing::subscriber::set_global_default(Listener::default())));
}

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() || *metadata.level() <= Level::WARN
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let id = self.next.fetch_add(1, Ordering::Relaxed) + 1;
        self.open.lock().insert(id, (span.metadata().name(), Instant::now()));
        Id::from_u64(id)
    }

    fn try_close(&self, id: Id) -> bool {
        if let Some((name, start)) = self.open.lock().remove(&id.into_u64()) {
            *PHASES.lock().entry(name).or_default() += start.elapsed();
        }
        true
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            eprintln!("forkling: {value:?}")
        });
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
