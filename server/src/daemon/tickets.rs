//! Tickets hand a key to a browser, so that the key is in no link, and so in no history.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use forkling_engine::BuildOptions;
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

const LIFETIME: Duration = Duration::from_secs(300);
/// A key's oldest ticket makes way for one more than this.
const MOST_FOR_A_KEY: usize = 16;

/// What a ticket is good for.
#[derive(Serialize, ToSchema)]
pub(crate) struct Session {
    pub key: String,
    pub project: String,
}

/// By the hash of each ticket, so that the time of a look-up tells nothing.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<HashMap<blake3::Hash, (Instant, Session)>>);

impl Tickets {
    pub fn issue(&self, session: Session) -> String {
        let ticket = BuildOptions::new_id();
        let mut all = self.0.lock();
        all.retain(|_, (issued, _)| issued.elapsed() < LIFETIME);
        let own = Vec::from_iter(all.values().filter(|(_, other)| other.key == session.key).map(|it| it.0));
        if own.len() >= MOST_FOR_A_KEY {
            let oldest = own.into_iter().min();
            all.retain(|_, (issued, _)| Some(*issued) != oldest);
        }
        all.insert(blake3::hash(ticket.as_bytes()), (Instant::now(), session));
        ticket
    }

    /// It works once.
    pub fn redeem(&self, ticket: &str) -> Option<Session> {
        let (issued, session) = self.0.lock().remove(&blake3::hash(ticket.as_bytes()))?;
        (issued.elapsed() < LIFETIME).then_some(session)
    }
}
