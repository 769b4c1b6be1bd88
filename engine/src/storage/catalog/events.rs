//! The log of events. Each is written in the transaction of what it tells, so neither is found without the other.

use rusqlite::{Row, params};

use super::rows::{number, parsed};
use super::{Catalog, Change};
use crate::{EventInfo, EventOptions, Project, Result};

/// So many of each stream are kept, and up to [`PRUNE_EVERY`] more.
const KEPT: u64 = 100_000;
const PRUNE_EVERY: u64 = 256;

fn stream(project: &Project, is_of_network: bool) -> String {
    format!("{project}{}", if is_of_network { "/network" } else { "" })
}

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
}

impl Change<'_> {
    pub fn log(&mut self, event: &EventInfo) -> Result<()> {
        let stream = stream(&event.project, event.is_of_network());
        let last = "SELECT coalesce(max(sequence), 0) last FROM events WHERE stream = ?";
        let sequence = self.query(last, [&stream], |row| number(row, "last"))?[0] + 1;
        let json = serde_json::to_string(event).expect("plain data always encodes");
        self.execute("INSERT INTO events VALUES (?, ?, ?)", params![stream, sequence.cast_signed(), json])?;
        self.has_logged = true;
        if sequence % PRUNE_EVERY == 0 && sequence > KEPT {
            let oldest = (sequence - KEPT).cast_signed();
            self.execute("DELETE FROM events WHERE stream = ? AND sequence <= ?", params![stream, oldest])?;
        }
        Ok(())
    }

    pub fn remove_events(&self, project: &Project) -> Result<()> {
        self.execute("DELETE FROM events WHERE stream IN (?, ?)", [false, true].map(|it| stream(project, it)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Survives;

    #[test]
    fn a_busy_stream_keeps_its_latest_events_and_takes_none_from_another() {
        let folder = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&folder.path().join("catalog"), folder.path().join("reserve")).unwrap();
        let project = Project::default();
        let [quiet, busy] =
            ["sandbox.created", "network.denied"].map(|kind| EventInfo::new(&project, kind, "a", None));
        let count = KEPT.next_multiple_of(PRUNE_EVERY) + PRUNE_EVERY;
        let fill =
            |change: &mut Change<'_>| change.log(&quiet).and((0..count).try_for_each(|_| change.log(&busy)));
        catalog.write(Survives::Crash, fill).unwrap();
        let oldest = |network| {
            let options = EventOptions { after: Some(0), limit: 1, network, ..EventOptions::default() };
            catalog.events(&project, &options).unwrap()[0].sequence
        };
        assert_eq!([oldest(false), oldest(true)], [1, count - KEPT + 1]);
    }
}
