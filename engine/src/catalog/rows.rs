//! The catalog's rows, and how they are read. Their JSON is part of the bucket's format.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkling_snapshot::{CheckpointId, LayerId};
use rusqlite::types::Type;
use rusqlite::{Error, Result, Row};
use serde::{Deserialize, Serialize};

use crate::{Holder, HolderKind, SandboxId, Settings, Shape, State};

/// A checkpoint that is whole on disk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Durable {
    #[serde(with = "as_id")]
    pub id: CheckpointId,
    #[serde(with = "as_micros")]
    pub sealed_at: SystemTime,
}

/// A sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: SandboxId,
    pub name: Option<String>,
    pub template: String,
    pub shape: Shape,
    pub parent: Option<SandboxId>,
    #[serde(with = "as_micros")]
    pub created_at: SystemTime,
    pub state: State,
    pub reason: Option<String>,
    pub checkpoint: Durable,
    pub settings: Arc<Settings>,
}

/// A checkpoint that a user asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Kept {
    pub checkpoint: Durable,
    pub name: Option<String>,
    pub sandbox: SandboxId,
    pub template: String,
    pub shape: Shape,
    pub settings: Arc<Settings>,
    pub expires_ms: Option<u64>,
}

pub(crate) struct Holding {
    pub holder: Holder,
    pub checkpoint: Durable,
    pub layers: Vec<LayerId>,
}

pub(super) fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_micros().try_into().unwrap_or(i64::MAX))
}

pub(crate) mod as_micros {
    use super::{Deserialize, Duration, SystemTime};

    pub fn serialize<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_i64(super::micros(*time))
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<SystemTime, D::Error> {
        // Dates after the year 9999 cannot be printed.
        u64::deserialize(from)
            .map(|micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(1 << 57)))
    }
}

mod as_id {
    use super::{CheckpointId, Deserialize};

    pub fn serialize<S: serde::Serializer>(id: &CheckpointId, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(id)
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<CheckpointId, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

pub(super) fn number(row: &Row<'_>, column: &str) -> Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

pub(super) fn time(row: &Row<'_>, column: &str) -> Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(number(row, column)?))
}

pub(super) fn parsed<T>(row: &Row<'_>, column: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    let text: String = row.get(column)?;
    parse(&text).ok_or_else(|| {
        Error::FromSqlConversionFailure(0, Type::Text, format!("{text:?} is no {column}").into())
    })
}

pub(super) fn checkpoint(row: &Row<'_>) -> Result<CheckpointId> {
    parsed(row, "checkpoint", |id| id.parse().ok())
}

pub(super) fn layers(row: &Row<'_>) -> Result<Vec<LayerId>> {
    LayerId::unpack(&row.get::<_, Vec<u8>>("layers")?)
        .map_err(|error| Error::FromSqlConversionFailure(0, Type::Blob, error.into()))
}

fn settings(row: &Row<'_>) -> Result<Arc<Settings>> {
    parsed(row, "settings", |json| serde_json::from_str(json).ok().map(Arc::new))
}

fn shape(row: &Row<'_>) -> Result<Shape> {
    Ok(Shape {
        cpus: row.get("cpus")?,
        memory_bytes: number(row, "memory_bytes")?,
        disk_bytes: number(row, "disk_bytes")?,
    })
}

impl Durable {
    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        Ok(Self { id: checkpoint(row)?, sealed_at: time(row, "sealed_at")? })
    }
}

impl Record {
    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            id: SandboxId(row.get("id")?),
            name: row.get("name")?,
            template: row.get("template")?,
            shape: shape(row)?,
            parent: row.get::<_, Option<String>>("parent")?.map(SandboxId),
            created_at: time(row, "created_at")?,
            state: parsed(row, "state", |text| State::ALL.into_iter().find(|state| state.as_str() == text))?,
            reason: row.get("reason")?,
            checkpoint: Durable::of(row)?,
            settings: settings(row)?,
        })
    }
}

impl Kept {
    /// A checkpoint of that sandbox, with no name and no expiry.
    pub fn of_record(record: &Record, checkpoint: Durable) -> Self {
        let (sandbox, template, settings) =
            (record.id.clone(), record.template.clone(), record.settings.inherited().into());
        Self { checkpoint, name: None, sandbox, template, shape: record.shape, settings, expires_ms: None }
    }

    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            checkpoint: Durable::of(row)?,
            name: row.get("name")?,
            sandbox: SandboxId(row.get("sandbox")?),
            template: row.get("template")?,
            shape: shape(row)?,
            settings: settings(row)?,
            expires_ms: row.get::<_, Option<i64>>("expires_at")?.map(|micros| micros.cast_unsigned() / 1000),
        })
    }
}

impl Holding {
    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        let kind =
            parsed(row, "kind", |text| HolderKind::ALL.into_iter().find(|kind| kind.as_str() == text))?;
        let holder = Holder { kind, id: row.get("holder")?, name: row.get("name")? };
        Ok(Self { holder, checkpoint: Durable::of(row)?, layers: layers(row)? })
    }
}
