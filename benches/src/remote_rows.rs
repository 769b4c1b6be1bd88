//! The rows in which a guest resumes on a machine that has nothing of it, from a bucket that is some way off.

use std::thread;
use std::time::Duration;

use anyhow::Result;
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
pub(crate) struct Folder(pub Bucket, pub String);

impl Drop for Folder {
    fn drop(&mut self) {
        let Self(bucket, name) = self;
        let emptied = bucket
            .list(name)
            .map_err(anyhow::Error::from)
            .and_then(|all| in_parallel(&all, |found| Ok(bucket.delete(&format!("{name}/{}", found.name))?)));
        emptied.unwrap_or_else(|error| tracing::warn!("cannot empty {}: {error}", bucket.url(name)));
    }
}

/// For many requests to a bucket.
pub(crate) fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let work = &work;
    thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(32).max(1));
        let threads =
            Vec::from_iter(shares.map(|share| scope.spawn(move || share.iter().try_for_each(work))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })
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
    let store = bench.bucket()?;
    let scattered: Work =
        |subject, vm, before| touch(subject, vm, before * COLD_READS.div_ceil(10), COLD_READS, DIRTY);
    Ok(vec![
        measure(bench, &store, "resume-remote", |subject, vm, _| ping(subject, vm))?,
        measure(bench, &store, "resume-remote-work", scattered)?,
    ])
}
