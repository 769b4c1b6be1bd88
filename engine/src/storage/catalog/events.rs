//! The log of events. Each is written in the transaction of what it tells, so neither is found without the other.
//!
//! In a fleet it goes to its stream's outbox, and the stream itself is a copy of the bucket's.

use std::sync::atomic::Ordering;

use rusqlite::{Row, params};

use super::database::IN_FLEET;
use super::rows::{number, parsed};
use super::{Catalog, Change, Survives};
use crate::model::Cause;
use crate::{EventInfo, EventOptions, Project, Result};

/// So many of each stream are kept, and up to [`PRUNE_EVERY`] more.
pub(crate) const KEPT_EVENTS: u64 = 100_000;
const PRUNE_EVERY: u64 = 256;
const NETWORK: &str = "/network";
/// Starts the name of an outbox.
const OUTBOX: &str = ">";

/// A project's events, or those of its connections.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Stream {
    pub project: Project,
    pub is_of_network: bool,
}

fn stream(project: &Project, is_of_network: bool) -> String {
    format!("{project}{}", if is_of_network { NETWORK } else { "" })
}

impl Stream {
    fn outbox(&self) -> String {
        format!("{OUTBOX}{}", stream(&self.project, self.is_of_network))
    }
}

const LAST: &str = "SELECT coalesce(max(sequence), 0) last FROM events WHERE stream = ?";

fn event(row: &Row<'_>) -> rusqlite::Result<EventInfo> {
    Ok(EventInfo {
        sequence: number(row, "sequence")?,
        ..parsed(row, "json", |json| serde_json::from_str(json).ok())?
    })
}

impl Catalog {
    pub fn events(&self, project: &Project, options: &EventOptions) -> Result<Vec<EventInfo>> {
        let EventOptions { after, limit, subject, network, wait_ms: _ } = options;
        let order = if after.is_some() { "ASC" } else { "DESC" };
        let query = format!(
            "SELECT * FROM events WHERE stream = ?1 AND sequence > ?2 AND (?3 IS NULL OR instr(json, ?3) AND \
             ?3 IN (json ->> 'subject', json ->> 'name', json ->> 'source')) ORDER BY sequence {order} LIMIT ?4"
        );
        let after = i64::try_from(after.unwrap_or(0)).unwrap_or(i64::MAX);
        let limit = i64::try_from(*limit).unwrap_or(i64::MAX);
        let mut events =
            self.select(&query, params![stream(project, *network), after, subject, limit], event)?;
        events.sort_by_key(|event| event.sequence);
        Ok(events)
    }

    pub fn is_in_fleet(&self) -> bool {
        self.is_in_fleet.load(Ordering::SeqCst)
    }

    /// Puts the home's events so far into their outboxes, and all later ones too.
    pub fn join_fleet(&self) -> Result<()> {
        if !self.is_in_fleet() {
            self.write(Survives::PowerCut, |change| {
                change.execute("UPDATE events SET stream = ? || stream", [OUTBOX])?;
                change.put_document(IN_FLEET, "", Some("true"))
            })?;
            self.is_in_fleet.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    /// The sequence of the stream's latest event, or 0.
    pub fn last_event(&self, Stream { project, is_of_network }: &Stream) -> Result<u64> {
        Ok(self.select(LAST, [stream(project, *is_of_network)], |row| number(row, "last"))?[0])
    }

    pub fn sequence_of(&self, Stream { project, is_of_network }: &Stream, id: &str) -> Result<Option<u64>> {
        let query = "SELECT sequence FROM events WHERE stream = ? AND json ->> 'id' = ?";
        Ok(self.select(query, [&stream(project, *is_of_network), id], |row| number(row, "sequence"))?.pop())
    }

    /// The streams whose outboxes are not empty.
    pub fn outboxes(&self) -> Result<Vec<Stream>> {
        let query =
            "SELECT DISTINCT substr(stream, 2) name FROM events WHERE stream > ?1 AND stream < ?1 || '~'";
        self.select(query, [OUTBOX], |row| {
            parsed(row, "name", |name| {
                let project = name.strip_suffix(NETWORK);
                Some(Stream {
                    project: project.unwrap_or(name).parse().ok()?,
                    is_of_network: project.is_some(),
                })
            })
        })
    }

    /// The oldest that wait.
    pub fn outbox(&self, stream: &Stream, limit: usize) -> Result<Vec<EventInfo>> {
        let query = "SELECT * FROM events WHERE stream = ? ORDER BY sequence LIMIT ?";
        self.select(query, params![stream.outbox(), i64::try_from(limit).unwrap_or(i64::MAX)], event)
    }
}

impl Change<'_> {
    pub fn log(&mut self, event: &EventInfo) -> Result<()> {
        if self.is_in_fleet && event.reason.as_deref() == Some(Cause::ELSEWHERE) {
            return Ok(());
        }
        let stream = stream(&event.project, event.is_of_network());
        let stream = if self.is_in_fleet { format!("{OUTBOX}{stream}") } else { stream };
        let sequence = self.query(LAST, [&stream], |row| number(row, "last"))?[0] + 1;
        self.append(&stream, sequence, event)
    }

    /// For one from the bucket, which has its sequence.
    pub fn copy_event(&mut self, event: &EventInfo) -> Result<()> {
        self.append(&stream(&event.project, event.is_of_network()), event.sequence, event)
    }

    fn append(&mut self, stream: &str, sequence: u64, event: &EventInfo) -> Result<()> {
        let json = serde_json::to_string(event).expect("plain data always encodes");
        self.execute("INSERT INTO events VALUES (?, ?, ?)", params![stream, sequence.cast_signed(), json])?;
        self.has_logged = true;
        if sequence.is_multiple_of(PRUNE_EVERY) && sequence > KEPT_EVENTS {
            let oldest = (sequence - KEPT_EVENTS).cast_signed();
            self.execute("DELETE FROM events WHERE stream = ? AND sequence <= ?", params![stream, oldest])?;
        }
        Ok(())
    }

    /// Takes out all up to the last of `shipped`, if the outbox has that one.
    pub fn remove_from_outbox(&self, stream: &Stream, shipped: &[EventInfo]) -> Result<()> {
        let Some(last) = shipped.last() else { return Ok(()) };
        let statement = "DELETE FROM events WHERE stream = ?1 AND sequence <= (SELECT sequence FROM (\
             SELECT * FROM events WHERE stream = ?1 ORDER BY sequence LIMIT ?3) WHERE json ->> 'id' = ?2)";
        self.execute(
            statement,
            params![stream.outbox(), last.id, i64::try_from(shipped.len()).unwrap_or(i64::MAX)],
        )
    }

    pub fn remove_events(&self, project: &Project) -> Result<()> {
        let [main, network] = [false, true].map(|it| stream(project, it));
        self.execute(
            "DELETE FROM events WHERE stream IN (?1, ?2, ?3 || ?1, ?3 || ?2)",
            [&main, &network, OUTBOX],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_stream_keeps_its_latest_events_and_takes_none_from_another() {
        let folder = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&folder.path().join("catalog"), folder.path().join("reserve")).unwrap();
        let project = Project::default();
        let [quiet, busy] =
            ["sandbox.created", "network.denied"].map(|kind| EventInfo::new(&project, kind, "a", None));
        let count = KEPT_EVENTS.next_multiple_of(PRUNE_EVERY) + PRUNE_EVERY;
        let fill =
            |change: &mut Change<'_>| change.log(&quiet).and((0..count).try_for_each(|_| change.log(&busy)));
        catalog.write(Survives::Crash, fill).unwrap();
        let oldest = |network| {
            let options = EventOptions { after: Some(0), limit: 1, network, ..EventOptions::default() };
            catalog.events(&project, &options).unwrap()[0].sequence
        };
        assert_eq!([oldest(false), oldest(true)], [1, count - KEPT_EVENTS + 1]);
    }
}
