//! The rows that use the probe guest: 512 MiB with 256 MiB filled, unless said.

use std::thread::{self, available_parallelism, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkling_engine::{CreateOptions, PROBE_TEMPLATE, format_size};
use forkling_guest_kernel::probe::{Probe, Touch};

use crate::clock::{Sample, phase, sample};
use crate::firecracker::Firecracker;
use crate::linux::host::available_mib;
use crate::ours::Ours;
use crate::row::percentiles;
use crate::subject::{Blueprint, Subject, Vm, alternate, each};
use crate::{Bench, Row};

const MIB: f64 = (1 << 20) as f64;
pub(crate) const DIRTY: u64 = 256;
pub(crate) const COLD_READS: u64 = 2048;
const DEPTH: u64 = 200;
/// Lets the kernel finish tearing down the last machine, which would slow whichever side came next.
const BREATHER: Duration = Duration::from_millis(40);

fn ours(bench: &Bench, blueprint: &Blueprint) -> Result<Box<dyn Subject>> {
    Ok(Box::new(Ours::with(bench, blueprint, |_| ())?))
}

/// Forkling, then Firecracker if there is one.
pub fn subjects(bench: &Bench, blueprint: &Blueprint) -> Result<Vec<Box<dyn Subject>>> {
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
    Blueprint {
        options,
        label: format!(
            "probe, {} with {} filled",
            format_size(memory_bytes),
            format_size(bench.filled_pages * 4096)
        ),
        incremental,
    }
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
pub(crate) fn dirty(subject: &dyn Subject, vm: &mut Vm, step: u64) -> Result<()> {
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
pub(crate) fn clean(bench: &Bench, subject: &dyn Subject) -> Result<Vm> {
    let mut vm = filled(bench, subject)?;
    subject.park(&mut vm)?;
    subject.resume(&vm).map(|()| vm)
}

pub(crate) fn rest(subject: &dyn Subject) -> Result<()> {
    subject.rest().map(|()| sleep(BREATHER))
}

fn hot_resumes(bench: &Bench, subjects: &[Box<dyn Subject>], count: usize) -> Result<Vec<Vec<Sample>>> {
    let mut vms = each(subjects, |subject| filled(bench, subject))?;
    let samples = alternate(subjects.len(), count, |side, _| {
        let subject = &*subjects[side];
        let vm = &mut vms[side];
        subject.park(vm)?;
        rest(subject)?;
        Ok(sample(|| subject.resume(vm).and_then(|()| ping(subject, vm)))?.0)
    })?;
    subjects.iter().zip(vms).try_for_each(|(subject, vm)| finish(&**subject, vm)).map(|()| samples)
}

pub fn resume_hot(bench: &Bench) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    Ok(vec![Row::against_peer(
        bench,
        "resume-hot",
        &guest,
        &hot_resumes(bench, &subjects(bench, &guest)?, bench.samples(100))?,
    )])
}

pub fn resume_size(bench: &Bench) -> Result<Vec<Row>> {
    let large = blueprint(bench, 5 << 30, false);
    let samples =
        hot_resumes(bench, &[ours(bench, &usual(bench, false))?, ours(bench, &large)?], bench.samples(50))?;
    Ok(vec![Row::of_ratio(bench, "resume-size", &large, &samples, ["512_mib_ms", "5_gib_ms"])])
}

/// Each sample has a guest of its own, which has been through `earlier` cold resumes.
fn cold_resumes(bench: &Bench, name: &str, earlier: u64) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    let subjects = subjects(bench, &guest)?;
    let samples = alternate(subjects.len(), bench.samples(9), |side, _| {
        let subject = &*subjects[side];
        let mut vm = filled(bench, subject)?;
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
    })?;
    Ok(vec![Row::against_peer(bench, name, &guest, &samples)])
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

fn forks(bench: &Bench, name: &str, children: usize, at_once: usize, count: usize) -> Result<Row> {
    let guest = usual(bench, true);
    let subjects = subjects(bench, &guest)?;
    let mut parents = each(&subjects, |subject| clean(bench, subject))?;
    let samples = alternate(subjects.len(), count, |side, step| {
        let subject = &*subjects[side];
        let parent = &mut parents[side];
        dirty(subject, parent, step)?;
        rest(subject)?;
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
    })?;
    subjects.iter().zip(parents).try_for_each(|(subject, vm)| finish(&**subject, vm))?;
    Ok(Row::against_peer(bench, name, &guest, &samples))
}

pub fn fork(bench: &Bench) -> Result<Vec<Row>> {
    Ok(vec![forks(bench, "fork", 1, 1, bench.samples(100))?])
}

/// Forkling starts children side by side. The second row lets Firecracker do so too.
pub fn fork_100(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = vec![forks(bench, "fork-100", 100, 1, bench.samples(5))?];
    if bench.firecracker.is_some() {
        rows.push(forks(
            bench,
            "fork-100-parallel",
            100,
            4 * available_parallelism()?.get(),
            bench.samples(5),
        )?);
    }
    Ok(rows)
}

pub fn pause_small(bench: &Bench) -> Result<Vec<Row>> {
    let guest = usual(bench, true);
    let subjects = subjects(bench, &guest)?;
    let mut vms = each(&subjects, |subject| clean(bench, subject))?;
    let samples = alternate(subjects.len(), bench.samples(50), |side, step| {
        let subject = &*subjects[side];
        let vm = &mut vms[side];
        dirty(subject, vm, step)?;
        rest(subject)?;
        let (sample, ()) = sample(|| subject.save(vm, false))?;
        subject.resume(vm).map(|()| sample)
    })?;
    subjects.iter().zip(vms).try_for_each(|(subject, vm)| finish(&**subject, vm))?;
    Ok(vec![Row::against_peer(bench, "pause-small", &guest, &samples)])
}

pub fn pause_full(bench: &Bench) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    let subjects = subjects(bench, &guest)?;
    let mut bytes = vec![0; subjects.len()];
    let samples = alternate(subjects.len(), bench.samples(7), |side, _| {
        let subject = &*subjects[side];
        let vm = filled(bench, subject)?;
        rest(subject)?;
        let (sample, ()) = sample(|| subject.save(&vm, true))?;
        bytes[side] = subject.stored_bytes()?;
        subject.resume(&vm).and_then(|()| finish(subject, vm)).map(|()| sample)
    })?;
    let mut row = Row::against_peer(bench, "pause-full", &guest, &samples);
    row.details.extend(
        ["stored_mib", "peer_stored_mib"]
            .map(str::to_owned)
            .into_iter()
            .zip(bytes.into_iter().map(|bytes| bytes as f64 / MIB)),
    );
    Ok(vec![row])
}

pub fn fork_stop(bench: &Bench) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    let subjects = subjects(bench, &guest)?;
    let samples = alternate(subjects.len(), bench.samples(7), |side, _| {
        let subject = &*subjects[side];
        let parent = filled(bench, subject)?;
        rest(subject)?;
        let (mut sample, children) = timed_fork(subject, &parent, 1, 1)?;
        sample.phases.insert("(the whole fork)", sample.total);
        sample.total = subject.standstill(&sample).context("the parent's stop was not measured")?;
        children.into_iter().chain([parent]).try_for_each(|vm| finish(subject, vm)).map(|()| sample)
    })?;
    Ok(vec![Row::against_peer(bench, "fork-stop", &guest, &samples)])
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
    Ok(Row::of_ratio(bench, name, &guest, &samples, ["depth_1_ms", "depth_200_ms"]))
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
    let mut processes = vec!["self".to_owned()];
    for task in std::fs::read_dir("/proc/self/task")? {
        let children = std::fs::read_to_string(task?.path().join("children")).unwrap_or_default();
        processes.extend(children.split_whitespace().map(str::to_owned));
    }
    let tasks = processes
        .iter()
        .flat_map(|process| std::fs::read_dir(format!("/proc/{process}/task")))
        .flatten()
        .flatten();
    let this_thread = rustix::thread::gettid().as_raw_pid().to_string();
    let tasks = tasks.filter(|task| task.file_name() != *this_thread);
    let ticks = |task: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(task.path().join("stat")).ok()?;
        stat.rsplit(')')
            .next()?
            .split_whitespace()
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().ok())
            .sum::<Option<u64>>()
    };
    Ok(Duration::from_millis(10 * tasks.filter_map(ticks).sum::<u64>()))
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
    let mut row = Row::of_values(bench, "density", &guest, "MiB", &[each]);
    row.details.insert("idle_cpu_percent_for_all".into(), 100.0 * busy.div_duration_f64(idle));
    Ok(vec![row])
}
