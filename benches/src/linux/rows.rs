//! The script of each Linux row: Python with pandas, or the user's own template and command.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use forkling_engine::CreateOptions;

use super::firecracker::Firecracker;
use super::forkling::WARM_CACHE_MIB;
use super::host::available_mib;
use super::meter::{Meter, Outcome, Plan};
use super::python::{answer, first_answer, heavy_work, run, step, synced_appends, with_dataframe};
use super::side::Side;
use super::{blueprint, compare};
use crate::clock::phase;
use crate::files::mib_in_ram;
use crate::row::percentiles;
use crate::subject::Blueprint;
use crate::{Bench, Row};

pub(super) const WITH_DATAFRAME: &str = "a dataframe loaded";
const CYCLE_ROUNDS: usize = 20;
const SYNCS: u64 = 50;
/// By then every quiet guest has begun its recovery point, which takes memory of its own for a while.
const UNTIL_SAVED: Duration = Duration::from_secs(10);

pub(super) fn python(bench: &Bench, with: &str, incremental: bool) -> Blueprint {
    let mut options = CreateOptions::default();
    options.kernel.clone_from(&bench.custom.kernel);
    options.shape.cpus = 2;
    blueprint(options, with, incremental)
}

/// A checkpoint that holds the dataframe, and the running guest that it was taken of.
fn checkpoint_with_dataframe(side: &mut dyn Side) -> Result<(String, String)> {
    let guest = with_dataframe(side)?;
    let checkpoint = side.checkpoint(&guest)?;
    Ok((checkpoint, guest))
}

fn resumes(
    meter: &mut Meter,
    samples: usize,
    guest: &str,
    ask: impl Fn(&mut dyn Side) -> Result<()>,
) -> Result<Outcome> {
    meter.rounds(Plan::Latency, samples, |meter| {
        if Firecracker::of(&mut *meter.side).is_some_and(|firecracker| !firecracker.tracks_dirty_pages) {
            meter.uncounted(|side| side.pause(guest))?;
        } else {
            meter.request("pause", |side| side.pause(guest))?;
        }
        meter.rest()?;
        meter.timed(|side| {
            side.resume(guest)?;
            ask(side)
        })
    })
}

/// Firecracker's quickest way back: its process stays, and nothing is saved.
fn pauses_in_place(meter: &mut Meter, samples: usize, guest: &str) -> Result<Outcome> {
    let set_state = |side: &mut dyn Side, state| match Firecracker::of(side) {
        Some(firecracker) => firecracker.machines.get(guest)?.set_state(state),
        None => Ok(()),
    };
    meter.rounds(Plan::Latency, samples, |meter| {
        set_state(meter.side, "Paused")?;
        meter.rest()?;
        meter.timed(|side| {
            set_state(side, "Resumed")?;
            answer(side, guest, 0)
        })
    })
}

pub fn resume(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-resume", &python(bench, WITH_DATAFRAME, false), &[], |meter| {
        let guest = with_dataframe(meter.side)?;
        let mut outcome = resumes(meter, bench.samples(20), &guest, |side| answer(side, &guest, 0))?;
        if Firecracker::of(&mut *meter.side).is_some() {
            let [median, _] = percentiles(pauses_in_place(meter, bench.samples(20), &guest)?.values);
            outcome.details.insert(meter.time_name("resume_in_place"), median);
        }
        Ok(outcome)
    })
}

pub fn resume_mapped(bench: &Bench) -> Result<Vec<Row>> {
    compare(
        bench,
        "linux-resume-mapped",
        &python(bench, WITH_DATAFRAME, false),
        &["--warm-cache=0B"],
        |meter| {
            let guest = with_dataframe(meter.side)?;
            resumes(meter, bench.samples(20), &guest, |side| answer(side, &guest, 0))
        },
    )
}

pub fn create(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-create", &python(bench, "pandas imported", false), &[], |meter| {
        // This one keeps the template in use.
        with_dataframe(meter.side)?;
        meter.rounds(Plan::Latency, bench.samples(20), |meter| {
            let guest = timed_start(meter, |side| side.create(), first_answer)?;
            meter.side.remove(&guest)
        })
    })
}

/// Each step does its work in a guest and goes on in a fork of it.
pub fn fork(bench: &Bench) -> Result<Vec<Row>> {
    let guest = python(bench, &format!("{WITH_DATAFRAME}, {} steps of history", bench.history), true);
    compare(bench, "linux-fork", &guest, &[], |meter| {
        let side = &mut *meter.side;
        let mut parent = with_dataframe(side)?;
        for number in 1..=bench.history {
            step(side, &parent, number)?;
            // Firecracker's diffs are merged, so its guests' ancestry cannot matter.
            if Firecracker::of(side).is_none() {
                let child = side.fork(&parent)?;
                answer(side, &child, number)?;
                side.remove(&std::mem::replace(&mut parent, child))?;
            }
        }
        let mut steps = bench.history;
        meter.rounds(Plan::Latency, bench.samples(15), |meter| {
            steps += 1;
            meter.request("step", |side| step(side, &parent, steps))?;
            let child = timed_start(meter, |side| side.fork(&parent), |side, id| answer(side, id, steps))?;
            meter.request("parent_answer", |side| answer(side, &parent, steps))?;
            meter.side.remove(&std::mem::replace(&mut parent, child))
        })
    })
}

/// Times a new guest from its `start` until it has done what `ask` asks, and returns it.
fn timed_start(
    meter: &mut Meter,
    start: impl FnOnce(&mut dyn Side) -> Result<String>,
    ask: impl FnOnce(&mut dyn Side, &str) -> Result<()>,
) -> Result<String> {
    meter.timed(|side| start(side).and_then(|guest| ask(side, &guest).map(|()| guest)))
}

fn timed_child(meter: &mut Meter, checkpoint: &str) -> Result<String> {
    timed_start(meter, |side| side.fork_checkpoint(checkpoint), |side, id| answer(side, id, 0))
}

pub fn fork_checkpoint(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-fork-checkpoint", &python(bench, WITH_DATAFRAME, false), &[], |meter| {
        let (checkpoint, _) = checkpoint_with_dataframe(meter.side)?;
        // This one keeps the checkpoint in use.
        let first = meter.side.fork_checkpoint(&checkpoint)?;
        answer(meter.side, &first, 0)?;
        meter.rounds(Plan::Latency, bench.samples(20), |meter| {
            let child = timed_child(meter, &checkpoint)?;
            meter.side.remove(&child)
        })
    })
}

pub fn rollback(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-rollback", &python(bench, WITH_DATAFRAME, false), &[], |meter| {
        let (checkpoint, guest) = checkpoint_with_dataframe(meter.side)?;
        meter.rounds(Plan::Latency, bench.samples(20), |meter| {
            meter.request("step", |side| step(side, &guest, 1))?;
            meter.rest()?;
            meter.timed(|side| {
                side.rollback(&guest, &checkpoint)?;
                answer(side, &guest, 0)
            })
        })
    })
}

pub fn cycle(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-cycle", &python(bench, WITH_DATAFRAME, true), &[], |meter| {
        let guest = with_dataframe(meter.side)?;
        meter.side.pause(&guest)?;
        let mut steps = 0;
        let outcome = meter.rounds(Plan::BusyTime, bench.samples(3), |meter| {
            for _ in 0..CYCLE_ROUNDS {
                steps += 1;
                meter.timed(|side| {
                    side.resume(&guest)?;
                    step(side, &guest, steps)
                })?;
                meter.request("pause", |side| side.pause(&guest))?;
                meter.side.tidy()?;
            }
            Ok(())
        })?;
        meter.side.resume(&guest)?;
        answer(meter.side, &guest, steps)?;
        Ok(outcome)
    })
}

pub fn work(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-work", &python(bench, WITH_DATAFRAME, false), &[], |meter| {
        let (checkpoint, parent) = checkpoint_with_dataframe(meter.side)?;
        meter.side.remove(&parent)?;
        meter.rounds(Plan::LongLatency, bench.samples(3), |meter| {
            meter.uncounted(Firecracker::copy_disk_for_next_guest)?;
            let child = timed_start(meter, |side| side.fork_checkpoint(&checkpoint), heavy_work)?;
            meter.uncounted(|side| answer(side, &child, 0))?;
            meter.side.remove(&child)
        })
    })
}

/// A sample is the mean of many syncs in one request.
pub fn fsync(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "linux-fsync", &python(bench, "appending 4 KiB at a time", false), &[], |meter| {
        Firecracker::copy_disk_for_next_guest(meter.side)?;
        let guest = meter.side.create()?;
        let mut outcome = meter.rounds(Plan::Latency, bench.samples(10), |meter| {
            meter.timed(|side| synced_appends(side, &guest, SYNCS))
        })?;
        outcome.values.iter_mut().for_each(|value| *value /= SYNCS as f64);
        Ok(outcome)
    })
}

/// Each sample is a child, and all stay. The one value is their mean.
pub fn density(bench: &Bench) -> Result<Vec<Row>> {
    let children = bench.samples(50);
    let guest = python(bench, &format!("{WITH_DATAFRAME}, {children} children"), false);
    compare(bench, "linux-density", &guest, &[], |meter| {
        let (checkpoint, _) = checkpoint_with_dataframe(meter.side)?;
        meter.rest_fully()?;
        // Workers that are cached already are charged to the children too.
        let cached = meter.side.caches()?.get(WARM_CACHE_MIB).copied().unwrap_or_default();
        let before = available_mib()? + cached;
        let files_before = mib_in_ram(&bench.scratch)?;
        let mut outcome =
            meter.rounds(Plan::SamplesOnly, children, |meter| timed_child(meter, &checkpoint).map(drop))?;
        sleep(UNTIL_SAVED);
        meter.rest_fully()?;
        // Where the benchmark has put the home in RAM, it stands for a disk.
        let files = (mib_in_ram(&bench.scratch)? - files_before) / children as f64;
        outcome.values = vec![(before - available_mib()?) / children as f64 - files];
        outcome.details.insert("files_mib".into(), files);
        outcome.unit = "MiB";
        outcome.phases.clear();
        Ok(outcome)
    })
}

/// A command may write to its disk, so Firecracker must go on from each new state, and so takes diffs.
fn custom(bench: &Bench) -> Blueprint {
    blueprint(bench.custom.clone(), &format!("running `{}`", bench.command.join(" ")), true)
}

fn run_command(bench: &Bench, side: &mut dyn Side, guest: &str) -> Result<()> {
    phase("answer", || run(side.agent(guest)?, &bench.command)).map(drop)
}

pub fn command_resume(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "command-resume", &custom(bench), &[], |meter| {
        let guest = meter.side.create()?;
        run_command(bench, meter.side, &guest)?;
        resumes(meter, bench.samples(20), &guest, |side| run_command(bench, side, &guest))
    })
}

pub fn command_fork(bench: &Bench) -> Result<Vec<Row>> {
    compare(bench, "command-fork", &custom(bench), &[], |meter| {
        let mut parent = meter.side.create()?;
        meter.rounds(Plan::Latency, bench.samples(15), |meter| {
            meter.request("step", |side| run_command(bench, side, &parent))?;
            let child =
                timed_start(meter, |side| side.fork(&parent), |side, id| run_command(bench, side, id))?;
            meter.side.remove(&std::mem::replace(&mut parent, child))
        })
    })
}
