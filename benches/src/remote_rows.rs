//! The rows in which a guest resumes on a machine that has nothing of it, from a bucket that is some way off.

use std::time::Duration;

use anyhow::{Context, Result};
use forkling_bucket::Bucket;
use forkling_engine::{Config, StoreAddress};

use crate::clock::sample;
use crate::ours::Ours;
use crate::probe_rows::{COLD_READS, DIRTY, filled, finish, ping, touch, usual};
use crate::row::{MIB, percentiles, phases, times};
use crate::subject::{Subject, Vm, alternate};
use crate::{Bench, Row};

const BASELINE: &str = "Forkling downloading everything first";
const DELAY: Duration = Duration::from_millis(20);

/// The answer that stops the clock, given how often the guest has been resumed before.
type Work = fn(&dyn Subject, &mut Vm, u64) -> Result<()>;

/// A folder of a bucket, which is emptied on drop.
struct Folder(Bucket, String);

impl Drop for Folder {
    fn drop(&mut self) {
        let Self(bucket, name) = self;
        let emptied = bucket.list(name).and_then(|all| {
            all.iter().try_for_each(|found| bucket.delete(&format!("{name}/{}", found.name)))
        });
        emptied.unwrap_or_else(|error| tracing::warn!("cannot empty {}: {error}", bucket.url(name)));
    }
}

fn measure(bench: &Bench, store: &StoreAddress, name: &str, work: Work) -> Result<Row> {
    let guest = usual(bench, false);
    let mut traffic = Vec::new();
    let prefix = bench.scratch.file_name().unwrap_or_default().to_string_lossy();
    let samples = alternate(2, bench.samples(5), |side, round| {
        let folder = Folder(Bucket::new(store.clone())?, format!("{prefix}-{name}-{round}-{side}"));
        let machine = |delay, lazy| {
            let mut store = store.join(&folder.1);
            store.delay = delay;
            Ours::with(bench, &guest, |config: &mut Config| (config.store, config.lazy) = (Some(store), lazy))
        };
        // As in `resume-cold`, the guest has been through one cold resume before.
        let first = machine(Duration::ZERO, true)?;
        let mut vm = filled(bench, &first)?;
        first.park(&mut vm).and_then(|()| first.forget()).and_then(|()| first.resume(&vm))?;
        work(&first, &mut vm, 0)?;
        first.engine().drain()?;
        drop(first);
        let stored: u64 = folder.0.list(&folder.1)?.iter().map(|found| found.size).sum();

        let second = machine(DELAY, side == 0)?;
        second.rest()?;
        let (taken, ()) = sample(|| second.resume(&vm).and_then(|()| work(&second, &mut vm, 1)))?;
        let [fetched, _] = second.engine().store_traffic();
        traffic.extend((side == 0 && round > 0).then_some([fetched, stored].map(|bytes| bytes as f64 / MIB)));
        // The check of every byte need not wait for each request.
        second.engine().drain()?;
        drop(second);
        let third = machine(Duration::ZERO, false)?;
        third.resume(&vm).and_then(|()| finish(&third, vm)).map(|()| taken)
    })?;
    // Firecracker has no store, so the peer is always the one that downloads everything first.
    let mut row = bench.timed_row(name, &guest, &samples[..1]);
    row.compare_with(BASELINE, times(&samples[1]), phases(&samples[1]));
    let [fetched, stored] = [0, 1].map(|column| percentiles(traffic.iter().map(|bytes| bytes[column]))[0]);
    let [_, most] = percentiles(traffic.iter().map(|[fetched, stored]| 100.0 * fetched / stored));
    let details = [("fetched_mib", fetched), ("stored_mib", stored), ("most_fetched_percent", most)];
    row.details.extend(details.map(|(name, value)| (name.to_owned(), value)));
    Ok(row)
}

pub fn resume_remote(bench: &Bench) -> Result<Vec<Row>> {
    let (url, variables) = bench.store.clone().context("it needs a bucket")?;
    let mut store: StoreAddress = url.parse()?;
    store.variables = variables;
    let scattered: Work =
        |subject, vm, before| touch(subject, vm, before * COLD_READS.div_ceil(10), COLD_READS, DIRTY);
    Ok(vec![
        measure(bench, &store, "resume-remote", |subject, vm, _| ping(subject, vm))?,
        measure(bench, &store, "resume-remote-work", scattered)?,
    ])
}
