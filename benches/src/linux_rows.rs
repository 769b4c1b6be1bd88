//! The rows that use Linux: Python with pandas, or the user's own template and command.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use forkling_engine::CreateOptions;
use forkling_protocol::{Command, Reply, Request, client};

use crate::clock::{phase, sample};
use crate::subject::{Blueprint, Subject, Vm, alternate};
use crate::{Bench, Row};

const ROWS: u64 = 100_000;
const STEPS: u64 = 200;
/// Long enough on the emulated host for the last machine to be torn down.
const BREATHER: Duration = Duration::from_millis(500);

/// Changes the dataframe, and grows the heap with objects that stay.
const WORK: &str = "step += 1; df['n'] += 1; kept.append({str(i): [i, step] for i in range(300)}); \
    kept.append(df.head(2000).groupby('group')['n'].sum())";

pub fn blueprint(options: CreateOptions, with: &str, incremental: bool) -> Blueprint {
    let label = format!("Linux, {}, {}, {with}", options.template, options.shape);
    Blueprint { options, label, incremental }
}

fn python(incremental: bool) -> Blueprint {
    let mut options = CreateOptions::default();
    options.shape.cpus = 2;
    blueprint(options, "a dataframe loaded", incremental)
}

pub fn eval(subject: &dyn Subject, vm: &Vm, code: &str) -> Result<Option<String>> {
    let evaluation = client::eval(subject.agent(vm)?, code, |_| {})?;
    ensure!(evaluation.error.is_none(), "Python failed: {:?}", evaluation.error);
    Ok(evaluation.value)
}

fn with_dataframe(subject: &dyn Subject) -> Result<Vm> {
    let vm = subject.create()?;
    let code = format!(
        "import pandas; df = pandas.DataFrame({{'n': range({ROWS})}}); df['group'] = df.n % 7; step = 0; kept = []"
    );
    eval(subject, &vm, &code)?;
    answer(subject, &vm, 0).map(|()| vm)
}

/// Asks for a number that only the dataframe knows, after `steps` of work.
fn answer(subject: &dyn Subject, vm: &Vm, steps: u64) -> Result<()> {
    let value = phase("answer", || eval(subject, vm, "int(df['n'].iloc[-1])"))?;
    ensure!(value == Some((ROWS - 1 + steps).to_string()), "Python answered {value:?} after {steps} steps");
    Ok(())
}

fn run_command(subject: &dyn Subject, vm: &Vm, argv: &[String]) -> Result<()> {
    phase("answer", || {
        let mut stream = subject.agent(vm)?;
        client::send(&mut stream, Request::Spawn(Command { argv: argv.to_vec(), ..Command::default() }))?;
        loop {
            match client::receive(&mut stream, |_| {})? {
                Reply::Attached { .. } => {}
                Reply::Exited(exit) if exit.code == Some(0) => return Ok(()),
                other => bail!("the command must exit with 0, and ended with {other:?}"),
            }
        }
    })
}

type Step<'a> = &'a dyn Fn(&dyn Subject, &Vm, u64) -> Result<()>;

fn resumes(
    bench: &Bench,
    name: &str,
    guest: &Blueprint,
    start: &dyn Fn(&dyn Subject) -> Result<Vm>,
    answer: Step,
) -> Result<Vec<Row>> {
    let subjects = bench.both(guest)?;
    let mut vms = [start(&*subjects[0])?, start(&*subjects[1])?];
    let samples = alternate(bench.samples(20), |side, _| {
        let (subject, vm) = (&*subjects[side], &mut vms[side]);
        subject.park(vm)?;
        subject.rest()?;
        sleep(BREATHER);
        Ok(sample(|| subject.resume(vm).and_then(|()| answer(subject, vm, 0)))?.0)
    })?;
    Ok(vec![Row::against_peer(bench, name, guest, &samples)])
}

/// Each step does `work` in a guest and goes on in a fork of it. The steps after `history` are timed.
fn forks(
    bench: &Bench,
    name: &str,
    guest: &Blueprint,
    start: &dyn Fn(&dyn Subject) -> Result<Vm>,
    history: u64,
    [work, answer]: [Step; 2],
) -> Result<Vec<Row>> {
    let subjects = bench.both(guest)?;
    let go_on = |subject: &dyn Subject, parent: &mut Vm, steps: u64| {
        let (sample, child) = sample(|| {
            let child = subject.fork(parent, 1, 1)?.remove(0);
            answer(subject, &child, steps).map(|()| child)
        })?;
        subject.remove(&std::mem::replace(parent, child)).map(|()| sample)
    };
    let mut tips = Vec::new();
    for subject in &subjects {
        let mut tip = start(&**subject)?;
        for step in 1..=history {
            work(&**subject, &tip, step)?;
            if subject.has_ancestry() {
                go_on(&**subject, &mut tip, step)?;
            }
        }
        tips.push(tip);
    }
    let samples = alternate(bench.samples(15), |side, round| {
        let (subject, tip, steps) = (&*subjects[side], &mut tips[side], history + round + 1);
        work(subject, tip, steps)?;
        subject.rest()?;
        sleep(BREATHER);
        go_on(subject, tip, steps)
    })?;
    Ok(vec![Row::against_peer(bench, name, guest, &samples)])
}

pub fn resume(bench: &Bench) -> Result<Vec<Row>> {
    resumes(bench, "linux-resume", &python(false), &with_dataframe, &answer)
}

pub fn fork(bench: &Bench) -> Result<Vec<Row>> {
    let work = |subject: &dyn Subject, vm: &Vm, _| eval(subject, vm, WORK).map(drop);
    forks(bench, "linux-fork", &python(true), &with_dataframe, STEPS, [&work, &answer])
}

fn custom(bench: &Bench, incremental: bool) -> Blueprint {
    blueprint(bench.custom.clone(), &format!("running `{}`", bench.command.join(" ")), incremental)
}

pub fn command_resume(bench: &Bench) -> Result<Vec<Row>> {
    let run = |subject: &dyn Subject, vm: &Vm, _| run_command(subject, vm, &bench.command);
    let start = |subject: &dyn Subject| subject.create().and_then(|vm| run(subject, &vm, 0).map(|()| vm));
    resumes(bench, "command-resume", &custom(bench, false), &start, &run)
}

pub fn command_fork(bench: &Bench) -> Result<Vec<Row>> {
    let run = |subject: &dyn Subject, vm: &Vm, _| run_command(subject, vm, &bench.command);
    forks(bench, "command-fork", &custom(bench, true), &|subject| subject.create(), 0, [&run, &run])
}
