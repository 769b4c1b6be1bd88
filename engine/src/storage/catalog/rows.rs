//! Reads records from the catalog's rows.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkling_snapshot::{CheckpointId, LayerId};
use rusqlite::types::Type;
use rusqlite::{Connection, Error, Params, Result, Row};

use super::{BuildRecord, CheckpointRecord, Durable, Holding, Key, SandboxRecord};
use crate::{Holder, Project, SandboxId, Settings, Shape, State};

/// Reads one row.
pub(super) type Parse<T> = fn(&Row<'_>) -> Result<T>;

/// Runs a statement that yields rows.
pub(super) fn query<T>(db: &Connection, sql: &str, values: impl Params, parse: Parse<T>) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map(values, parse)?.collect()
}

pub(super) fn number(row: &Row<'_>, column: &str) -> Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

pub(super) fn duration(row: &Row<'_>, column: &str) -> Result<Duration> {
    number(row, column).map(Duration::from_micros)
}

pub(super) fn time(row: &Row<'_>, column: &str) -> Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + duration(row, column)?)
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

pub(super) fn tag(row: &Row<'_>) -> Result<Key> {
    Ok(Key::Tag(row.get("name")?, row.get("tag")?))
}

fn settings(row: &Row<'_>) -> Result<Arc<Settings>> {
    parsed(row, "settings", |json| serde_json::from_str(json).ok().map(Arc::new))
}

fn project(row: &Row<'_>) -> Result<Project> {
    parsed(row, "project", |name| name.parse().ok())
}

/// Without its project.
fn name(row: &Row<'_>) -> Result<Option<String>> {
    Ok(row.get::<_, Option<String>>("name")?.map(|name| Project::split(&name).1.to_owned()))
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

impl SandboxRecord {
    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            id: SandboxId(row.get("id")?),
            project: project(row)?,
            name: name(row)?,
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

impl CheckpointRecord {
    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            checkpoint: Durable::of(row)?,
            project: project(row)?,
            name: name(row)?,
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
        let kind = parsed(row, "kind", |text| serde_json::from_value(text.into()).ok())?;
        let id: String = row.get("holder")?;
        // A template's project is in its name, which starts the key of each of its shapes.
        let (of_template, id) = match id.split_once(',') {
            Some((template, shape)) => {
                let (project, template) = Project::split(template);
                (project, format!("{template},{shape}"))
            }
            None => (Project::split(&row.get::<_, Option<String>>("name")?.unwrap_or_default()).0, id),
        };
        let project =
            if row.get::<_, Option<String>>("project")?.is_some() { project(row)? } else { of_template };
        Ok(Self {
            holder: Holder { kind, id, name: name(row)? },
            project,
            checkpoint: Durable::of(row)?,
            layers: layers(row)?,
        })
    }
}

impl BuildRecord {
    pub(super) fn of(row: &Row<'_>) -> Result<Self> {
        let warm = Durable::of(row)?;
        let has_files = row.get::<_, Option<String>>("files")?.is_some();
        let files = if has_files { Some(parsed(row, "files", |id| id.parse().ok())?) } else { None };
        let files = files.map(|id| Durable { id, ..warm });
        let blueprint = parsed(row, "blueprint", |json| serde_json::from_str(json).ok())?;
        Ok(Self { id: row.get("id")?, name: row.get("name")?, blueprint, warm, files })
    }
}
