//! `export` and `import`: a sandbox or a checkpoint as one stream.

use std::io::{Read, Write};
use std::sync::Arc;

use forkling_snapshot::{Archive, Checkpoint};
use serde::{Deserialize, Serialize};

use super::Engine;
use crate::runtime::Runtime;
use crate::sandbox::{Event, Named, PauseCause, state};
use crate::storage::{CheckpointRecord, Durable, Key, SandboxRecord, Survives};
use crate::{
    Error, ErrorKind, Holder, HolderKind, Result, Settings, Shape, check_name, format_size, split_template,
};

/// What an export says besides its checkpoint, as JSON. The export's version covers it.
#[derive(Serialize, Deserialize)]
struct About {
    kind: HolderKind,
    template: String,
    shape: Shape,
    settings: Settings,
}

/// How to take in an export.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ImportOptions {
    /// A name for it.
    pub name: Option<String>,
    /// Lets it have the project's volumes, folders and secrets that it names. Without this, such an export is refused.
    pub connect: bool,
}

/// Reads an export to its end, and checks every checksum.
pub fn check_export(source: impl Read) -> Result<()> {
    Ok(Archive::open(source)?.skim()?)
}

impl Engine {
    /// Writes all that a checkpoint needs, or the present state of a running or paused sandbox, which keeps it.
    pub fn export(&self, source: &str, mut out: impl Write) -> Result<()> {
        let found = self.replicator.find(&self.project, source)?;
        let kind =
            if matches!(found, Named::Sandbox(_)) { HolderKind::Sandbox } else { HolderKind::Checkpoint };
        let exported = self.sandboxes.present_state(&found).and_then(|(checkpoint, record)| {
            let CheckpointRecord { template, shape, settings, .. } = record;
            let about = About { kind, template, shape, settings: settings.inherited() };
            Ok(checkpoint.export(serde_json::to_vec(&about).expect("plain data always encodes"), &mut out)?)
        });
        exported.map_err(|error| error.during(format_args!("cannot export {source}")))
    }

    /// Takes in an export under a new id: a sandbox's as a paused sandbox, and a checkpoint's as a checkpoint.
    /// Nothing in it is trusted, and if any of it is wrong, nothing is kept.
    pub fn import(&self, source: impl Read, name: Option<&str>) -> Result<Holder> {
        self.import_with(source, &ImportOptions { name: name.map(str::to_owned), connect: false })
    }

    /// The same, with more choices.
    pub fn import_with(&self, source: impl Read, options: &ImportOptions) -> Result<Holder> {
        let _actor = self.act();
        let name = options.name.as_deref();
        let unpacked = self.unpack(source, name, options.connect);
        let imported = unpacked.and_then(|(about, checkpoint)| self.list_import(about, &checkpoint, name));
        self.storage.gc.request();
        let holder = imported.map_err(|error| error.during("cannot import"))?;
        self.replicator.push(format_args!("{} is imported", holder.id), |key| key.is_of(&holder.id))?;
        Ok(holder)
    }

    /// Checks an export, and stores its checkpoint.
    fn unpack(
        &self,
        source: impl Read,
        name: Option<&str>,
        connect: bool,
    ) -> Result<(About, Arc<Checkpoint>)> {
        self.sandboxes.gate.check_open()?;
        if let Some(name) = name {
            check_name(name)?;
            self.replicator.pull_exactly(&self.project, name)?;
            self.sandboxes.registry.check_name_is_free(&self.project, name)?;
        }
        let archive = Archive::open(source)?;
        let mut about: About = serde_json::from_slice(archive.about())
            .map_err(|error| invalid!("the export's description makes no sense: {error}"))?;
        about.settings = about.settings.inherited();
        split_template(&about.template)?;
        about.settings.check()?;
        let wanted = about.settings.connections().join(", ");
        let advice = "if you trust it with those of this project, import it with --connect";
        ensure!(connect || wanted.is_empty(), invalid!("it would use {wanted}; {advice}"));
        let is_exportable = [HolderKind::Sandbox, HolderKind::Checkpoint].contains(&about.kind);
        let is_sound = about.shape.validated()? == about.shape && is_exportable;
        ensure!(is_sound, invalid!("the export's description makes no sense"));
        Runtime::check_foreign(archive.state(), archive.sizes(), about.shape)?;
        self.sandboxes.team.check_stored(&self.project, archive.unpacked_bytes())?;
        // It is unpacked into a scratch file, and from there into the store.
        let needed = archive.unpacked_bytes().saturating_mul(2);
        let available = self.storage.budget.available()?;
        if needed > available {
            let [needed, available] = [needed, available].map(format_size);
            let message = format!("it needs {needed} of disk, and {available} is available");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let checkpoint = archive.unpack(&self.storage.store)?;
        self.storage.persist(&checkpoint)?;
        Ok((about, checkpoint))
    }

    fn list_import(&self, about: About, checkpoint: &Checkpoint, name: Option<&str>) -> Result<Holder> {
        let About { kind, template, shape, settings } = about;
        let registry = &self.sandboxes.registry;
        let catalog = &self.storage.catalog;
        let _open = self.sandboxes.gate.enter()?;
        let _naming = registry.lock_names();
        if let Some(name) = name {
            registry.check_name_is_free(&self.project, name)?;
        }
        let name = name.map(str::to_owned);
        let durable = Durable::now(checkpoint);
        let created = SandboxRecord {
            name: name.clone(),
            ..state::created(&self.project, &template, shape, durable, settings.into())
        };
        let sandbox = state::after(&created, Event::Paused(durable, PauseCause::Asked(Default::default())))?;
        let as_checkpoint = (kind == HolderKind::Checkpoint).then(|| CheckpointRecord {
            name: name.clone(),
            ..CheckpointRecord::of_sandbox(&sandbox, durable)
        });
        let id = if as_checkpoint.is_some() { durable.id.to_string() } else { sandbox.id.to_string() };

        let key =
            if as_checkpoint.is_some() { Key::Checkpoint(durable.id) } else { Key::Sandbox(id.clone()) };
        let claim = self.sandboxes.ownership.claim_name(&self.project, name.as_deref(), key)?;
        catalog.lineage().add(&id, None);
        let added = catalog.write(Survives::PowerCut, |change| {
            change.add_checkpoint(checkpoint, durable.sealed_at)?;
            match &as_checkpoint {
                Some(record) => {
                    change.add_kept(record).and_then(|()| change.log(&record.event("checkpoint.imported")))
                }
                None => {
                    change.add_sandbox(&sandbox).and_then(|()| change.log(&sandbox.event("sandbox.imported")))
                }
            }
        });
        added.inspect_err(|_| catalog.lineage().remove(&id))?;
        claim.keep();
        match as_checkpoint {
            Some(record) => _ = registry.add_durable_checkpoint(record),
            None => registry.add_stopped(sandbox),
        }
        Ok(Holder { kind, id, name })
    }
}
