//! The row for a search through the Python package, which runs beside the daemon.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};

use super::forkling::Forkling;
use super::host::HostWatch;
use super::python::{STEP, with_dataframe};
use super::rows::{WITH_DATAFRAME, python};
use crate::row::percentiles;
use crate::{Bench, Clock, Row};

/// The one row that needs Python.
pub const SEARCH_ROW: &str = "linux-search";
/// The distribution's, since the emulated host can be given all that this one needs by one folder.
pub const PYTHON: &str = "/usr/bin/python3";
static PACKAGE: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../python/src/forkling");

pub fn search(bench: &Bench) -> Result<Vec<Row>> {
    let guest = python(bench, WITH_DATAFRAME, false);
    let mut forkling = Forkling::start(bench, &guest, &[], &mut HostWatch::new()?)?;
    let sandbox = with_dataframe(&mut forkling)?;
    let folder = tempfile::tempdir_in(&bench.scratch)?;
    fs::create_dir(folder.path().join("forkling"))?;
    for file in PACKAGE.files() {
        fs::write(folder.path().join("forkling").join(file.path()), file.contents())?;
    }
    let client = forkling.client();
    let output = Command::new(PYTHON)
        .args(["-S", "-c", include_str!("timed_search.py"), &sandbox, STEP, &bench.samples(5).to_string()])
        .env_clear()
        .envs([("FORKLING_URL", client.status().url.as_str()), ("FORKLING_KEY", client.key())])
        .current_dir(&folder)
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {PYTHON}"))?;
    ensure!(
        output.status.success(),
        "the search ended with {}; it needs Python 3.11 or later",
        output.status
    );
    forkling.stop()?;

    // For each search, the milliseconds of a step, and those of them that the client's process ran.
    let samples: Vec<[f64; 2]> = serde_json::from_slice(&output.stdout)?;
    let times = Vec::from_iter(samples.iter().map(|[step, _]| *step));
    let mut row = bench.row(SEARCH_ROW, &guest, &format!("{}/step", bench.clock.unit()), &times);
    let rate = if bench.clock == Clock::Wall { "steps_per_second" } else { "steps_per_1000_minstr" };
    row.details.insert(rate.into(), 1000.0 / row.p50);
    row.details.insert(
        "client_percent".into(),
        percentiles(samples.iter().map(|[step, own]| 100.0 * own / step))[0],
    );
    Ok(vec![row])
}
