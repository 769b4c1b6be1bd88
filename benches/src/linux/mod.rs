//! The Linux rows: a real daemon over its HTTP API, and then Firecracker over its own.
//!
//! A row is a script that runs once for each [`Side`](side::Side), under a [`Meter`]. Only one side has processes
//! at a time, so all that the host does meanwhile is that side's.

mod counters;
mod firecracker;
mod forkling;
pub mod host;
mod kept;
mod meter;
pub mod python;
pub mod rows;
pub mod search;
mod side;

use anyhow::{Context, Result};
use firecracker::Firecracker;
use forkling::Forkling;
use forkling_engine::CreateOptions;
use host::HostWatch;
use meter::{Meter, Outcome};

use crate::row::{FIRECRACKER, percentiles};
use crate::subject::Blueprint;
use crate::{Bench, Row};

/// Describes a Linux guest. `with` says what it holds or does.
pub fn blueprint(options: CreateOptions, with: &str, incremental: bool) -> Blueprint {
    let kernel = options.kernel.as_deref().and_then(|path| path.file_name()).unwrap_or("Linux".as_ref());
    let label = format!("{}, {}, {}, {with}", kernel.display(), options.template, options.shape);
    Blueprint { options, label, incremental }
}

/// Runs `script` on a daemon that is started with `flags`, then on Firecracker if there is one.
fn compare(
    bench: &Bench,
    name: &str,
    guest: &Blueprint,
    flags: &[&str],
    script: impl Fn(&mut Meter) -> Result<Outcome>,
) -> Result<Vec<Row>> {
    let mut watch = HostWatch::new()?;
    let mut forkling = Forkling::start(bench, guest, flags, &mut watch)?;
    let ours = script(&mut Meter::new(&mut forkling, &mut watch, bench.clock))?;
    forkling.stop()?;
    let mut row = bench.row(name, guest, ours.unit, &ours.values);
    row.phases = ours.phases;
    row.details = ours.details;
    row.notes = ours.notes;

    if let Some(program) = &bench.firecracker {
        let mut firecracker = Firecracker::start(bench, program, guest)?;
        let peer = script(&mut Meter::new(&mut firecracker, &mut watch, bench.clock)).context(FIRECRACKER)?;
        row.compare_with(FIRECRACKER, percentiles(peer.values), peer.phases);
        row.details.extend(peer.details.into_iter().map(|(name, value)| (format!("peer_{name}"), value)));
        row.notes.extend(peer.notes);
        row.notes.sort();
        row.notes.dedup();
    }
    Ok(vec![row])
}
