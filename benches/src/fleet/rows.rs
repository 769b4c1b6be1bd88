//! What a forwarded request and a hand-over cost, and how many forks a fleet makes.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forkling_engine::CheckpointOptions;
use forkling_guest_kernel::probe::{Probe, Touch};
use forkling_server::Client;

use super::daemons::{Fleet, bucket_requests, filled, finish, ping};
use crate::probe_rows::{DIRTY, usual};
use crate::row::{millis, percentiles};
use crate::subject::Vm;
use crate::{Bench, Row};

/// The clients of `fleet-forks`, and how long each sample lasts.
const CLIENTS: usize = 6;
const WINDOW: Duration = Duration::from_secs(3);

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    work().map(|()| millis(began.elapsed()))
}

fn wait_for_the_bucket(client: &Client, vm: &Vm) -> Result<String> {
    let mut durable = CheckpointOptions::default();
    durable.wait = true;
    Ok(client.checkpoint(&vm.id, &durable)?.id)
}

pub fn forward(bench: &Bench) -> Result<Vec<Row>> {
    let (fleet, guest) = (Fleet::new(bench, 2)?, usual(bench, false));
    let [owner, other] = [fleet.start(0, "a")?, fleet.start(1, "b")?];
    let mut vm = filled(&owner.client, &guest.options, bench.filled_pages)?;
    wait_for_the_bucket(&owner.client, &vm)?;
    ping(&other.client, &mut vm)?;
    let mut row = |name, work: fn(&Client, &mut Vm) -> Result<()>| -> Result<Row> {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..bench.samples(500) {
            for (times, daemon) in times.iter_mut().zip([&other, &owner]) {
                times.push(timed(|| work(&daemon.client, &mut vm))?);
            }
        }
        let mut row = bench.row(name, &guest, "ms", &times[0]);
        let [direct, _] = percentiles(times[1].iter().copied());
        row.details = [("direct_ms".into(), direct), ("added_ms".into(), row.p50 - direct)].into();
        Ok(row)
    };
    let logs = |client: &Client, vm: &mut Vm| Ok(client.logs(&vm.id).map(drop)?);
    let rows = vec![row("fleet-forward", logs)?, row("fleet-forward-stream", ping)?];
    finish(&other.client, vm).map(|()| rows)
}

pub fn hand_over(bench: &Bench) -> Result<Vec<Row>> {
    let (fleet, guest) = (Fleet::new(bench, 2)?, usual(bench, false));
    let mut owner = fleet.start(0, "first")?;
    let mut vm = filled(&owner.client, &guest.options, bench.filled_pages)?;
    let (mut waits, mut drains) = (Vec::new(), Vec::new());
    for round in 0..bench.samples(5) {
        // Its home is new, so it has nothing of the guest.
        let taker = fleet.start((round + 1) % 2, &round.to_string())?;
        let (began, mut longest) = (Instant::now(), 0.0_f64);
        thread::scope(|scope| {
            let drain = scope.spawn(|| owner.stop());
            for step in (0..).take_while(|_| !drain.is_finished()) {
                let touch = Touch {
                    seed: 1,
                    span: vm.filled_pages,
                    start: step % 2 * DIRTY,
                    reads: 0,
                    writes: DIRTY,
                };
                let (expected, asked) = (vm.model.touch(touch), Instant::now());
                let answer = Probe::new(taker.client.console(&vm.id)?).touch(touch)?;
                longest = longest.max(millis(asked.elapsed()));
                ensure!(answer == expected, "a probe's scattered pages have the wrong sum");
                sleep(Duration::from_millis(5));
            }
            drain.join().expect("it does not panic")
        })?;
        ensure!(taker.client.daemons()?[0].running == 1, "the guest was not handed over");
        waits.push(longest);
        drains.push(millis(began.elapsed()));
        owner = taker;
    }
    let mut row = bench.row("fleet-hand-over", &guest, "ms", &waits);
    row.details.insert("whole_drain_ms".into(), percentiles(drains)[0]);
    finish(&owner.client, vm).map(|()| vec![row])
}

pub fn forks(bench: &Bench) -> Result<Vec<Row>> {
    let guest = usual(bench, false);
    let measure = |count: usize| -> Result<Row> {
        let fleet = Fleet::new(bench, count)?;
        let daemons = fleet.start_all()?;
        let mut sources = Vec::new();
        for daemon in &daemons {
            let vm = filled(&daemon.client, &guest.options, bench.filled_pages)?;
            sources.push(Vm { id: wait_for_the_bucket(&daemon.client, &vm)?, ..vm.clone() });
            daemon.client.remove(&vm.id)?;
        }
        // Each request goes to the next daemon, as behind a load balancer.
        let search = |place: usize| -> Result<usize> {
            let (began, source) = (Instant::now(), &sources[place % count]);
            let mut clients = daemons.iter().map(|daemon| &daemon.client).cycle().skip(place);
            let mut next = || clients.next().expect("it cycles");
            let mut made = 0;
            while began.elapsed() < WINDOW {
                let mut child =
                    Vm { id: next().fork(&source.id, 1)?.remove(0).id.to_string(), ..source.clone() };
                ping(next(), &mut child)?;
                next().remove(&child.id)?;
                next();
                made += 1;
            }
            Ok(made)
        };
        let requests = || daemons.iter().map(bucket_requests).sum::<Result<f64>>();
        let (before, mut all, mut times) = (requests()?, 0, Vec::new());
        for _ in 0..=bench.samples(3) {
            let began = Instant::now();
            let made: usize = thread::scope(|scope| {
                let clients = Vec::from_iter((0..CLIENTS).map(|place| scope.spawn(move || search(place))));
                clients.into_iter().map(|client| client.join().expect("it does not panic")).sum::<Result<_>>()
            })?;
            times.push(millis(began.elapsed()) / made as f64);
            all += made;
        }
        let mut row = bench.row(&format!("fleet-forks-{count}"), &guest, "ms/fork", &times[1..]);
        let per_fork = (requests()? - before) / all as f64;
        row.details =
            [("forks_per_second".into(), 1000.0 / row.p50), ("bucket_requests_per_fork".into(), per_fork)]
                .into();
        Ok(row)
    };
    (1..=3).map(measure).collect()
}
