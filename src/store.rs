//! `df`, `gc` and `verify`.

use anyhow::Result;
use forkling_engine::{Collection, Damage, HolderKind, HolderUsage, format_size};

use crate::output::{FAILURE, or_dash, print, print_json, table_with};
use crate::progress;
use crate::session::Session;

pub fn usage(session: &Session, json: bool) -> Result<u8> {
    let usage = session.client()?.usage()?;
    if json {
        return print_json(&usage);
    }
    let rows = usage.holders.into_iter().map(|HolderUsage { holder, own_bytes, total_bytes, .. }| {
        let name = or_dash(holder.name);
        [holder.kind.as_str().into(), holder.id, name, format_size(own_bytes), format_size(total_bytes)]
    });
    print(table_with(["KIND", "ID", "NAME", "OWN", "TOTAL"], rows))?;
    let [stored, available, resident] =
        [usage.stored_bytes, usage.available_bytes, usage.resident_bytes].map(format_size);
    print(format!("\n{stored} stored, {available} available, {resident} of layers in RAM")).map(|()| 0)
}

pub fn collect(session: &Session, json: bool) -> Result<u8> {
    let collection = session.client()?.collect()?;
    if json {
        return print_json(&collection);
    }
    let Collection { freed_bytes, stored_bytes, freed_in_bucket_bytes, .. } = collection;
    let [freed, stored, in_bucket] = [freed_bytes, stored_bytes, freed_in_bucket_bytes].map(format_size);
    let in_bucket = session.home.has_store().then(|| format!(", {in_bucket} freed in the bucket"));
    print(format!("{freed} freed, {stored} stored{}", in_bucket.unwrap_or_default())).map(|()| 0)
}

pub fn verify(session: &Session, json: bool) -> Result<u8> {
    let client = session.client()?;
    let found = progress::during("reading everything that is stored", || client.verify())?;
    let code = if found.damaged.is_empty() { 0 } else { FAILURE };
    if json {
        return print_json(&found).map(|_| code);
    }
    for Damage { holder, project, problems, .. } in &found.damaged {
        let fate = match holder.kind {
            HolderKind::Template => " (it will boot anew)",
            HolderKind::BuildCache => " (it was emptied)",
            _ => "",
        };
        let label = holder.name.as_ref().unwrap_or(&holder.id);
        let label =
            if project.is_default() { label.clone() } else { format!("{label} of the project {project}") };
        print(format!("{} {label}{fate}: {}", holder.kind.as_str(), problems.join("; ")))?;
    }
    let affected = format!("{} affected by damage", found.damaged.len());
    let verdict = if code == 0 { "all is sound" } else { &affected };
    print(format!("{} checkpoints and {} layers read: {verdict}", found.checkpoints, found.layers))?;
    Ok(code)
}
