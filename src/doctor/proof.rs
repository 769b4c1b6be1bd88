//! Proves a host with a real guest in a scratch home: one that is busy on two vCPUs, and checks all that it holds.

use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use forkling_engine::{CheckpointOptions, CreateOptions, Error};
use forkling_server::Client;
use serde::Deserialize;

use super::findings::{Findings, Verdict};
use crate::guest::printed_within;
use crate::scratch::ScratchHome;
use crate::session::Session;
use crate::{daemon, prerequisites, progress};

/// Busy forks go on for this long, within those numbers.
const FORKING: Duration = Duration::from_secs(25);
const FORKS: std::ops::RangeInclusive<usize> = 5..=200;
/// Turns a guest that hangs into a failure. It is ample for the emulated host.
const PATIENCE: Duration = Duration::from_secs(360);
const SAMPLES: usize = 9;
/// For the daemon to make a standby between two samples.
const REST: Duration = Duration::from_millis(300);
/// The guest's clock is set by a message, which may be a while on its way.
const WALL_CLOCK_TOLERANCE: f64 = 2.0;
const RATE_TOLERANCE: f64 = 1.02;

const BOOT_FIX: &str =
    "run `forkling setup`; in a VM, turn nested virtualisation on; else attach the report to a bug";
const STORE_FIX: &str =
    "see that the temporary folder has 1 GiB free, or set TMPDIR; else attach the report to a bug";
const BUG_FIX: &str = "keep no state that matters on this host, and attach the report to a bug";

/// What `check` in `workload.py` prints. Its times are in seconds.
#[derive(Deserialize)]
struct Checked {
    wall: f64,
    /// How long a timer for the time asked for took, by the guest's own clock.
    slept: f64,
}

struct Proof {
    session: Session,
    options: CreateOptions,
    /// The sandbox that goes on from step to step.
    sandbox: String,
}

type Step = fn(&mut Proof, &Client) -> Result<String>;

const STEPS: [(&str, Step, &str); 6] = [
    ("boot", Proof::boot, BOOT_FIX),
    ("pause", Proof::pause, STORE_FIX),
    ("restart", Proof::restart, BUG_FIX),
    (
        "clocks",
        Proof::time_a_sleep,
        "see that the host's clock source is tsc; else attach the report to a bug",
    ),
    ("forks", Proof::fork, BUG_FIX),
    ("speed", Proof::measure, BUG_FIX),
];

/// Takes the steps until one fails. Then it returns the guest's console, if there is one.
pub fn prove(findings: &mut Findings) -> Result<Option<String>> {
    let home = ScratchHome::new("forkling-doctor-")?;
    let mut options = CreateOptions::default();
    options.template = "base".to_owned();
    options.shape.cpus = 2;
    options.shape.memory_bytes = 256 << 20;
    let mut proof = Proof { session: Session::scratch(home.path())?, options, sandbox: String::new() };
    prerequisites::ensure(&proof.session.cache, &proof.options)?;
    for ((name, step, fix), number) in STEPS.into_iter().zip(1..) {
        let _spinner =
            progress::spinner(format!("proving the host: {name}, step {number} of {}", STEPS.len()));
        match proof.session.client().and_then(|client| step(&mut proof, &client)) {
            Ok(text) => findings.add(Verdict::Ok, name, text),
            Err(error) => {
                findings.add_with_fix(Verdict::Fail, name, format!("{error:#}"), fix);
                return Ok(proof.console());
            }
        }
    }
    Ok(None)
}

fn printed_by(client: &Client, sandbox: &str, code: &str) -> Result<String> {
    printed_within(client, sandbox, code, Some(PATIENCE))
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Has the guest check its memory, its file and its vector registers, and checks its clocks.
fn check(client: &Client, sandbox: &str, sleep: f64) -> Result<()> {
    let (before, started) = (unix_time(), Instant::now());
    let Checked { wall, slept } =
        serde_json::from_str(&printed_by(client, sandbox, &format!("check({sleep})"))?)?;
    let taken = started.elapsed().as_secs_f64();
    let off = (before - wall).max(wall - before - taken);
    ensure!(off < WALL_CLOCK_TOLERANCE, "the guest's clock is {off:.1} s off");
    ensure!(slept <= taken * RATE_TOLERANCE, "the guest counted {slept:.2} s in {taken:.2} s");
    Ok(())
}

impl Proof {
    fn boot(&mut self, client: &Client) -> Result<String> {
        self.sandbox = client.create(&self.options)?.id.to_string();
        printed_by(client, &self.sandbox, include_str!("workload.py"))?;
        let described = printed_by(client, &self.sandbox, "start(); describe()")?;
        check(client, &self.sandbox, 0.0)?;
        Ok(described.trim().to_owned())
    }

    fn pause(&mut self, client: &Client) -> Result<String> {
        client.pause(&self.sandbox)?;
        check(client, &self.sandbox, 0.0)?;
        Ok("the busy guest came back with its memory, its file and its vector registers".to_owned())
    }

    fn restart(&mut self, _: &Client) -> Result<String> {
        daemon::stop(&self.session)?;
        check(&self.session.client()?, &self.sandbox, 0.0)?;
        Ok("a new daemon resumed it from the disk, whole".to_owned())
    }

    /// A clock that ran slow would fall behind the wall clock meanwhile, and one that ran fast would overtake it.
    fn time_a_sleep(&mut self, client: &Client) -> Result<String> {
        check(client, &self.sandbox, 5.0)?;
        check(client, &self.sandbox, 0.0)?;
        Ok("its timers fire, and its clocks keep the host's time".to_owned())
    }

    /// Each child takes its parent's place.
    fn fork(&mut self, client: &Client) -> Result<String> {
        let started = Instant::now();
        let mut count = 0;
        while count < *FORKS.start() || count < *FORKS.end() && started.elapsed() < FORKING {
            count += 1;
            let child = client.fork(&self.sandbox, 1)?.remove(0).id.to_string();
            check(client, &self.sandbox, 0.0).with_context(|| format!("in the parent of fork {count}"))?;
            client.remove(&std::mem::replace(&mut self.sandbox, child))?;
            check(client, &self.sandbox, 0.0).with_context(|| format!("in the child of fork {count}"))?;
        }
        Ok(format!(
            "{count} forks of the busy guest, each of the one before, with right checksums on both sides"
        ))
    }

    fn measure(&mut self, client: &Client) -> Result<String> {
        let sandbox = self.sandbox.as_str();
        printed_by(client, sandbox, "stop()")?;
        let checkpoint = client.checkpoint(sandbox, &CheckpointOptions::default())?.id;
        // `start` returns the sandbox that is to answer.
        let median = |prepare: &dyn Fn() -> Result<(), Error>, start: &dyn Fn() -> Result<String, Error>| {
            let mut times = Vec::new();
            for _ in 0..SAMPLES {
                prepare()?;
                thread::sleep(REST);
                let started = Instant::now();
                let answering = start()?;
                let answer = printed_by(client, &answering, "print(PAGES)")?;
                times.push(started.elapsed());
                ensure!(answer.trim().parse::<u32>().is_ok(), "the guest answered {answer:?}");
                if answering != sandbox {
                    client.remove(&answering)?;
                }
            }
            times.sort();
            Ok(times[SAMPLES / 2].as_secs_f64() * 1000.0)
        };
        let resume =
            median(&|| client.pause(sandbox).map(drop), &|| Ok(client.resume(sandbox)?.id.to_string()))?;
        let fork = median(&|| Ok(()), &|| Ok(client.fork(sandbox, 1)?.remove(0).id.to_string()))?;
        let rollback = median(&|| Ok(()), &|| Ok(client.rollback(sandbox, &checkpoint)?.id.to_string()))?;
        Ok(format!(
            "resume {resume:.1} ms, fork {fork:.1} ms, rollback {rollback:.1} ms to Python's answer (medians of {SAMPLES})"
        ))
    }

    /// The sandbox's, or else that of a guest which failed before it became one.
    fn console(&self) -> Option<String> {
        let of_sandbox = || Client::of(&self.session.home).ok()??.logs(&self.sandbox).ok();
        let kept =
            || fs::read(fs::read_dir(self.session.home.failed_consoles()).ok()?.next()?.ok()?.path()).ok();
        kept().or_else(of_sandbox).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }
}
