//! What a daemon has besides when it is one of a fleet.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use forkling_engine::Project;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::Semaphore;

use super::uses::Uses;
use crate::peers::Peers;
use crate::telemetry::Label;

const LOOKUPS_WITHOUT_A_KEY: usize = 64;

pub(crate) struct Fleet {
    pub peers: Arc<Peers>,
    /// How long a drain waits for what is under way.
    pub drain_time: Duration,
    pub uses: Arc<Uses>,
    /// It has found its peers, and they have found it.
    pub is_ready: AtomicBool,
    pub is_draining: AtomicBool,
    pub has_left: AtomicBool,
    /// Held by a drain.
    pub draining: tokio::sync::Mutex<()>,
    /// When the last request came.
    pub last_request: Mutex<Instant>,
    /// When each project last worked on a build here.
    pub builders: Mutex<HashMap<Project, Instant>>,
    /// Anyone can name a sandbox, and the search for one costs requests to the store and to every peer.
    pub lookups_without_a_key: Arc<Semaphore>,
    /// When such a caller last made this daemon ask all peers for their news.
    pub refreshed_without_a_key: tokio::sync::Mutex<Instant>,
    pub forwarded: Counter,
    pub hand_overs: Family<Label<&'static str>, Counter>,
}

impl Fleet {
    pub fn new(peers: Arc<Peers>, drain_time: Duration) -> Self {
        let (uses, is_ready, is_draining, has_left, draining, builders, forwarded, hand_overs) =
            Default::default();
        Self {
            peers,
            drain_time,
            uses,
            is_ready,
            is_draining,
            has_left,
            draining,
            last_request: Instant::now().into(),
            builders,
            lookups_without_a_key: Semaphore::new(LOOKUPS_WITHOUT_A_KEY).into(),
            refreshed_without_a_key: Instant::now().into(),
            forwarded,
            hand_overs,
        }
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }
}
