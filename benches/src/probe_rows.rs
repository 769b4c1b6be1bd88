//! The rows that use the probe guest: 512 MiB with 256 MiB filled, unless said.

use std::fs;
use std::thread::{self, available_parallelism, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkling_engine::{CreateOptions, PROBE_TEMPLATE, format_size};
use forkling_guest_kernel::probe::{Probe, Touch};

use crate::clock::{Sample, phase, sample};
use crate::linux::host::{available_mib, processor_time};
use crate::ours::Ours;
use crate::probe_firecracker::Firecracker;
use crate::row::{Figures, MIB, percentiles};
use crate::subject::{Blueprint, Subject, Vm, alternate};
use crate::{Bench, Row};

pub(crate) const DIRTY: u64 = 256;
pub(crate) const COLD_READS: u64 = 2048;
const DEPTH: u64 = 200;
/// Lets the kernel finish tearing down the last machine, which would slow whichever side came next.
const BREATHER: Duration = Duration::from_millis(40);

fn ours(bench: &Bench, blueprint: &Blueprint) -> Result<Box<dyn Subject>> {
    Ok(Box::new(Ours::with(bench, blueprint, |_| ())?))
}

/// Forkling, then Firecracker if there is one.
fn subjects(bench: &Bench, blueprint: &Blueprint) -> Result<Vec<Box<dyn Subject>>> {
    let mut subjects = vec![ours(bench, blueprint)?];
    if let Some(program) = &bench.firecracker {
        subjects.push(Box::new(Firecracker::new(bench, program, blueprint)?));
    }
    Ok(subjects)
}

fn blueprint(bench: &Bench, memory_bytes: u64, incremental: bool) -> Blueprint {
    let mut options = CreateOptions::default();
    options.template = PROBE_TEMPLATE.into();
    options.shape.memory_bytes = memory_bytes;
    let [memory, filled] = [memory_bytes, bench.filled_pages * 4096].map(format_size);
    let label = format!("probe, {memory} with {filled} filled");
    Blueprint { options, label, incremental }
}

pub(crate) fn usual(bench: &Bench, incremental: bool) -> Blueprint {
    blueprint(bench, 512 << 20, incremental)
}

pub(crate) fn ping(subject: &dyn Subject, vm: &mut Vm) -> Result<()> {
    let answer = phase("answer", || Ok::<_, anyhow::Error>(Probe::new(subject.serial(vm)?).ping()?))?;
    ensure!(answer == vm.model.ping(), "a probe answered a ping wrongly");
    Ok(())
}

pub(crate) fn touch(subject: &dyn Subject, vm: &mut Vm, start: u64, reads: u64, writes: u64) -> Result<()> {
    let touch = Touch { seed: 1, span: vm.filled_pages, start, reads, writes };
    let answer = phase("answer", || Ok::<_, anyhow::Error>(Probe::new(subject.serial(vm)?).touch(touch)?))?;
    ensure!(answer == vm.model.touch(touch), "a probe's scattered pages have the wrong sum");
    Ok(())
}

/// Changes 256 scattered pages, other ones at each step.
fn dirty(subject: &dyn Subject, vm: &mut Vm, step: u64) -> Result<()> {
    touch(subject, vm, step * DIRTY, 0, DIRTY)
}

/// Checks every filled byte, off the clock, and removes the machine.
pub(crate) fn finish(subject: &dyn Subject, mut vm: Vm) -> Result<()> {
    let sum = Probe::new(subject.serial(&vm)?).checksum(0, vm.filled_pages)?;
    ensure!(sum == vm.model.checksum(0, vm.filled_pages), "a probe's memory has the wrong sum");
    subject.remove(&vm)
}

pub(crate) fn filled(bench: &Bench, subject: &dyn Subject) -> Result<Vm> {
    let mut vm = Vm { filled_pages: bench.filled_pages, ..subject.create()? };
    Probe::new(subject.serial(&vm)?).fill(0, vm.filled_pages)?;
    vm.model.fill(0, vm.filled_pages);
    Ok(vm)
}

/// A running guest whose fill has been saved, so that only later writes are dirty.
fn clean(bench: &Bench, subject: &dyn Subject) -> Result<Vm> {
    let mut vm = filled(bench, subject)?;
    subject.park(&mut vm)?;
    subject.resume(&vm).map(|()| vm)
}

fn rest(subject: &dyn Subject) -> Result<()> {
    subject.rest().map(|()| sleep(BREATHER))
}

/// Gives each subject one guest for all its samples, and checks that guest at the end.
fn with_one_guest(
    bench: &Bench,
    subjects: &[Box<dyn Subject>],
    count: usize,
    prepare: fn(&Bench, &dyn Subject) -> Result<Vm>,
    measure: impl Fn(&dyn Subject, &mut Vm, u64) -> Result<Sample>,
) -> Result<Vec<Vec<Sample>>> {
    let mut vms = subjects.iter().map(|subject| prepare(bench, &**subject)).collect::<Result<Vec<_>>>()?;
    let measure = |side: usize, step| measure(&*subjects[side], &mut vms[side], step);
    let samples = alternate(subjects.len(), bench.samples(count), measure)?;
    subjects.iter().zip(vms).try_for_each(|(subject, vm)| finish(&**subject, vm))?;
    Ok(samples)
}

/// A row whose every sample begins with 256 pages dirtied since the last.
fn after_small_changes(
    bench: &Bench,
    name: &str,
    count: usize,
    measure: impl Fn(&dyn Subject, &mut Vm, u64) -> Result<Sample>,
) -> Result<Vec<Row>> {
    let guest = usual(bench, true);
    let samples = with_one_guest(bench, &subjects(bench, &guest)?, count, clean, |subject, vm, step| {
        dirty(subject, vm, step)?;
        rest(subject)?;
        measure(subject, vm, step)
    })?;
    Ok(vec![bench.timed_row(name, &guest, &samples)])
}

/// A row whose every sample has a newly filled guest. `measure` is told the subject's place, and must remove the guest.
fn with_new_guests(
    bench: &Bench,
    name: &str,
    count: usize,
    mut measure: impl FnMut(&dyn Subject, Vm, usize) -> Result<Sample>,
) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    let subjects = subjects(bench, &guest)?;
    let measure = |side: usize, _| measure(&*subjects[side], filled(bench, &*subjects[side])?, side);
    let samples = alternate(subjects.len(), bench.samples(count), measure)?;
    Ok(vec![bench.timed_row(name, &guest, &samples)])
}

fn hot_resumes(bench: &Bench, subjects: &[Box<dyn Subject>], count: usize) -> Result<Vec<Vec<Sample>>> {
    with_one_guest(bench, subjects, count, filled, |subject, vm, _| {
        subject.park(vm)?;
        rest(subject)?;
        Ok(sample(|| subject.resume(vm).and_then(|()| ping(subject, vm)))?.0)
    })
}

pub fn resume_hot(bench: &Bench) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    let samples = hot_resumes(bench, &subjects(bench, &guest)?, 100)?;
    Ok(vec![bench.timed_row("resume-hot", &guest, &samples)])
}

pub fn resume_size(bench: &Bench) -> Result<Vec<Row>> {
    let large = blueprint(bench, 5 << 30, false);
    let samples = hot_resumes(bench, &[ours(bench, &usual(bench, false))?, ours(bench, &large)?], 50)?;
    Ok(vec![bench.ratio_row("resume-size", &large, [("512_mib_ms", &samples[0]), ("5_gib_ms", &samples[1])])])
}

/// Each sample has a guest of its own, which has been through `earlier` cold resumes.
fn cold_resumes(bench: &Bench, name: &str, earlier: u64) -> Result<Vec<Row>> {
    with_new_guests(bench, name, 9, |subject, mut vm, _| {
        let mut cold_resume = |number: u64| {
            subject.park(&mut vm)?;
            subject.forget()?;
            sleep(BREATHER);
            let start = number * COLD_READS.div_ceil(10);
            sample(|| subject.resume(&vm).and_then(|()| touch(subject, &mut vm, start, COLD_READS, DIRTY)))
        };
        for number in 0..earlier {
            cold_resume(number)?;
        }
        let (last, ()) = cold_resume(earlier)?;
        finish(subject, vm).map(|()| last)
    })
}

pub fn resume_cold(bench: &Bench) -> Result<Vec<Row>> {
    cold_resumes(bench, "resume-cold", 1)
}

pub fn resume_cold_first(bench: &Bench) -> Result<Vec<Row>> {
    cold_resumes(bench, "resume-cold-first", 0)
}

/// Forks `count` children and waits for each one's answer.
fn timed_fork(subject: &dyn Subject, parent: &Vm, count: usize, at_once: usize) -> Result<(Sample, Vec<Vm>)> {
    sample(|| {
        let mut children = subject.fork(parent, count, at_once)?;
        children.iter_mut().try_for_each(|child| ping(subject, child)).map(|()| children)
    })
}

fn forks(bench: &Bench, name: &str, children: usize, at_once: usize, count: usize) -> Result<Vec<Row>> {
    after_small_changes(bench, name, count, |subject, parent, step| {
        let (sample, mut children) = timed_fork(subject, parent, children, at_once)?;
        // The child must have the pages that were dirty.
        touch(subject, &mut children[0], step * DIRTY, DIRTY, 0)?;
        // A VM takes long to go, nearly all of it waiting.
        thread::scope(|scope| {
            let removals: Vec<_> =
                children.iter().map(|child| scope.spawn(|| subject.remove(child))).collect();
            removals.into_iter().try_for_each(|removal| removal.join().expect("removing does not panic"))
        })?;
        Ok(sample)
    })
}

pub fn fork(bench: &Bench) -> Result<Vec<Row>> {
    forks(bench, "fork", 1, 1, 100)
}

/// Forkling starts children side by side. The second row lets Firecracker do so too.
pub fn fork_100(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = forks(bench, "fork-100", 100, 1, 5)?;
    if bench.firecracker.is_some() {
        rows.extend(forks(bench, "fork-100-parallel", 100, 4 * available_parallelism()?.get(), 5)?);
    }
    Ok(rows)
}

pub fn pause_small(bench: &Bench) -> Result<Vec<Row>> {
    after_small_changes(bench, "pause-small", 50, |subject, vm, _| {
        let (sample, ()) = sample(|| subject.save(vm, false))?;
        subject.resume(vm).map(|()| sample)
    })
}

pub fn pause_full(bench: &Bench) -> Result<Vec<Row>> {
    let mut sizes = Figures::new();
    let mut rows = with_new_guests(bench, "pause-full", 7, |subject, vm, side| {
        rest(subject)?;
        let (sample, ()) = sample(|| subject.save(&vm, true))?;
        sizes
            .insert(["stored_mib", "peer_stored_mib"][side].to_owned(), subject.stored_bytes()? as f64 / MIB);
        subject.resume(&vm)?;
        finish(subject, vm).map(|()| sample)
    })?;
    rows[0].details = sizes;
    Ok(rows)
}

pub fn fork_stop(bench: &Bench) -> Result<Vec<Row>> {
    with_new_guests(bench, "fork-stop", 7, |subject, parent, side| {
        rest(subject)?;
        let (mut sample, children) = timed_fork(subject, &parent, 1, 1)?;
        sample.phases.insert("(the whole fork)", sample.total);
        // Each side has its own name for the phase in which the parent stands still.
        let standstill = ["stopped", "snapshot"][side];
        sample.total = *sample.phases.get(standstill).context("the parent's stop was not measured")?;
        children.into_iter().chain([parent]).try_for_each(|vm| finish(subject, vm)).map(|()| sample)
    })
}

/// Forks a chain whose every link stays alive, and then times the last step again and again, in turn with
/// the first step of another chain.
fn depth(bench: &Bench, name: &str, pace: Duration) -> Result<Row> {
    let guest = usual(bench, true);
    let subject = &*ours(bench, &guest)?;
    let step = |parent: &mut Vm, number: u64| {
        let due = Instant::now() + pace;
        dirty(subject, parent, number)?;
        sleep(due.saturating_duration_since(Instant::now()));
        timed_fork(subject, parent, 1, 1).map(|(sample, mut children)| (sample, children.remove(0)))
    };
    let mut tips = [clean(bench, subject)?, clean(bench, subject)?];
    subject.rest()?;
    for number in 1..DEPTH {
        tips[1] = step(&mut tips[1], number)?.1;
    }
    let mut spent = Vec::new();
    let samples = alternate(tips.len(), bench.samples(30), |side, _| {
        let mut parent = subject.fork(&tips[side], 1, 1)?.remove(0);
        let (sample, child) = step(&mut parent, DEPTH)?;
        spent.push(child);
        Ok(sample)
    })?;
    spent.into_iter().rev().take(2).try_for_each(|vm| finish(subject, vm))?;
    Ok(bench.ratio_row(name, &guest, [("depth_1_ms", &samples[0]), ("depth_200_ms", &samples[1])]))
}

pub fn fork_depth(bench: &Bench) -> Result<Vec<Row>> {
    Ok(vec![
        depth(bench, "fork-depth", Duration::from_millis(100))?,
        depth(bench, "fork-depth-back-to-back", Duration::ZERO)?,
    ])
}

/// The host's available memory in MiB, once it has stopped moving.
fn available_memory() -> Result<f64> {
    let readings = (0..5).map(|_| {
        sleep(Duration::from_millis(400));
        available_mib()
    });
    Ok(percentiles(readings.collect::<Result<Vec<_>>>()?)[0])
}

/// The processor time that the engine's threads and its workers have used.
fn cpu_time() -> Result<Duration> {
    let mut processes = String::from("self ");
    for task in fs::read_dir("/proc/self/task")? {
        processes += &fs::read_to_string(task?.path().join("children")).unwrap_or_default();
    }
    let all: Duration = processes.split_whitespace().filter_map(processor_time).sum();
    Ok(all.saturating_sub(processor_time("thread-self").context("cannot read this thread's time")?))
}

pub fn density(bench: &Bench) -> Result<Vec<Row>> {
    const CHILDREN: usize = 1000;
    let guest = usual(bench, true);
    let subject = &*ours(bench, &guest)?;
    let parent = clean(bench, subject)?;
    subject.rest()?;
    let before = available_memory()?;
    let (_, mut children) = timed_fork(subject, &parent, CHILDREN, 1)?;
    subject.rest()?;
    let each = (before - available_memory()?) / CHILDREN as f64;

    // Their first recovery points are no idle time.
    sleep(Duration::from_secs(20));
    let idle = Duration::from_secs(5);
    let busy_before = cpu_time()?;
    sleep(idle);
    let busy = cpu_time()?.saturating_sub(busy_before);
    finish(subject, children.remove(CHILDREN - 1))?;
    let mut row = bench.row("density", &guest, "MiB", &[each]);
    row.details.insert("idle_cpu_percent_for_all".into(), 100.0 * busy.div_duration_f64(idle));
    Ok(vec![row])
}

pub fn checkpoint(bench: &Bench) -> Result<Vec<Row>> {
    after_small_changes(bench, "checkpoint", 100, |subject, vm, _| {
        Ok(sample(|| subject.checkpoint(vm).and_then(|_| ping(subject, vm)))?.0)
    })
}

/// With `past_one`, Forkling's guest has taken a later checkpoint, so what it falls back to changes, durably.
fn rollbacks(bench: &Bench, name: &str, past_one: bool) -> Result<Row> {
    let guest = usual(bench, true);
    let subjects = subjects(bench, &guest)?;
    let prepare = |side: usize| -> Result<(Vm, String)> {
        let mut vm = clean(bench, &*subjects[side])?;
        // The second step of a search. After the first, Forkling expects the same pages to be written again.
        let mut step =
            |number| dirty(&*subjects[side], &mut vm, number).and_then(|()| subjects[side].checkpoint(&vm));
        step(0).and_then(|_| step(1)).map(|checkpoint| (vm, checkpoint))
    };
    let starts = (0..subjects.len()).map(prepare).collect::<Result<Vec<_>>>()?;
    let samples = alternate(subjects.len(), bench.samples(100), |side, step| {
        let subject = &*subjects[side];
        let (start, checkpoint) = &starts[side];
        dirty(subject, &mut start.clone(), step + 2)?;
        // Firecracker's diffs are merged, so its guests' ancestry cannot matter.
        if past_one && side == 0 {
            subject.checkpoint(start)?;
        }
        rest(subject)?;
        Ok(sample(|| subject.rollback(start, checkpoint).and_then(|()| ping(subject, &mut start.clone())))?.0)
    })?;
    subjects.iter().zip(starts).try_for_each(|(subject, (vm, _))| finish(&**subject, vm))?;
    Ok(bench.timed_row(name, &guest, &samples))
}

pub fn rollback(bench: &Bench) -> Result<Vec<Row>> {
    Ok(vec![rollbacks(bench, "rollback", false)?, rollbacks(bench, "rollback-further", true)?])
}
