//! `export` and `import`: a sandbox or a checkpoint as one stream.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::SystemTime;

use forkling_snapshot::Archive;
use serde::{Deserialize, Serialize};

use crate::catalog::{Durable, Kept, Record, Survives};
use crate::engine::Core;
use crate::guest::Guest;
use crate::lookup::Named;
use crate::sandbox::Sandbox;
use crate::types::check_name;
use crate::{
    Engine, Error, ErrorKind, Holder, HolderKind, Result, SandboxId, Settings, Shape, State, format_size,
    split_template,
};

/// What an export says besides its checkpoint, as JSON. The export's version covers it.
#[derive(Serialize, Deserialize)]
struct About {
    kind: HolderKind,
    template: String,
    shape: Shape,
    settings: Settings,
}

/// Reads an export to its end, and checks every checksum.
pub fn check_export(source: impl Read) -> Result<()> {
    Ok(Archive::open(source)?.skim()?)
}

impl Engine {
    /// Writes all that a checkpoint needs, or the present state of a running or paused sandbox, which keeps it.
    pub fn export(&self, source: &str, mut out: impl Write) -> Result<()> {
        let found = self.0.find_either(source)?;
        let mut exported = || -> Result<()> {
            let (checkpoint, kept) = self.0.present_state(&found)?;
            let kind =
                if matches!(found, Named::Sandbox(_)) { HolderKind::Sandbox } else { HolderKind::Checkpoint };
            let about = About {
                kind,
                template: kept.template,
                shape: kept.shape,
                settings: kept.settings.inherited(),
            };
            Ok(checkpoint.export(serde_json::to_vec(&about).expect("plain data always encodes"), &mut out)?)
        };
        exported().map_err(|error| error.during(format_args!("cannot export {source}")))
    }

    /// Takes in an export under a new id: a sandbox's as a paused sandbox, and a checkpoint's as a checkpoint.
    /// Nothing in it is trusted, and if any of it is wrong, nothing is kept.
    pub fn import(&self, source: impl Read, name: Option<&str>) -> Result<Holder> {
        let holder = self.0.import(source, name).map_err(|error| error.during("cannot import"));
        self.0.collect.request();
        let holder = holder?;
        self.0.acknowledge(format_args!("{} is imported", holder.id), |key| key.is_of(&holder.id))?;
        Ok(holder)
    }
}

impl Core {
    fn import(&self, source: impl Read, name: Option<&str>) -> Result<Holder> {
        self.check_open()?;
        if let Some(name) = name {
            check_name(name)
                .and_then(|()| self.catch_up_on(name))
                .and_then(|()| self.check_name_is_free(name))?;
        }
        let archive = Archive::open(source)?;
        let About { kind, template, shape, settings } = serde_json::from_slice(archive.about())
            .map_err(|error| Error::invalid(format!("the export's description makes no sense: {error}")))?;
        let settings = Arc::new(settings.inherited());
        split_template(&template).and_then(|_| settings.check())?;
        if shape.validated()? != shape || ![HolderKind::Sandbox, HolderKind::Checkpoint].contains(&kind) {
            return Err(Error::invalid("the export's description makes no sense"));
        }
        Guest::check_foreign(self, archive.state(), archive.sizes(), shape)?;
        // It is unpacked into a scratch file, and from there into the store.
        let (needed, available) =
            (archive.unpacked_bytes().saturating_mul(2), self.storage.budget.available()?);
        if needed > available {
            let [needed, available] = [needed, available].map(format_size);
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("it needs {needed} of disk, and {available} is available"),
            ));
        }
        let checkpoint = archive.unpack(&self.store)?;
        self.persist(&checkpoint)?;

        let (_open, _naming) = (self.while_open()?, self.naming.lock());
        name.map(|name| self.check_name_is_free(name)).transpose()?;
        let record = Record {
            id: SandboxId::random(),
            name: name.map(str::to_owned),
            template,
            shape,
            parent: None,
            created_at: SystemTime::now(),
            state: State::Paused,
            reason: None,
            checkpoint: Durable { id: checkpoint.id(), sealed_at: SystemTime::now() },
            settings,
        };
        let kept = (kind == HolderKind::Checkpoint)
            .then(|| Kept { name: record.name.clone(), ..Kept::of_record(&record, record.checkpoint) });
        let id = kept.as_ref().map_or_else(|| record.id.to_string(), |kept| kept.checkpoint.id.to_string());
        self.catalog.lineage().add(&id, None);
        let added = self.catalog.write(Survives::PowerCut, |change| {
            change.add_checkpoint(&checkpoint, record.checkpoint.sealed_at)?;
            match &kept {
                Some(kept) => change.add_kept(kept),
                None => change.add_sandbox(&record),
            }
        });
        added.inspect_err(|_| self.forget(&id))?;
        let name = record.name.clone();
        match kept {
            Some(kept) => drop(self.list_kept(kept)),
            None => self.sandboxes.write().insert(id.clone(), name.clone(), Sandbox::new(record)),
        }
        Ok(Holder { kind, id, name })
    }
}
