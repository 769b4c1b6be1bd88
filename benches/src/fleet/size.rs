//! What many daemons cost the bucket and one another, at rest and while every one of them makes changes.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::daemons::{Fleet, bucket_requests, own_mib};
use crate::daemon::Daemon;
use crate::linux::host::processor_time;
use crate::probe_rows::usual;
use crate::row::{millis, percentiles};
use crate::subject::Blueprint;
use crate::{Bench, Row};

/// In each sample, every daemon makes one sandbox, pauses it and removes it.
const WINDOW: Duration = Duration::from_secs(6);

fn cpu_seconds(daemon: &Daemon) -> Result<f64> {
    let time = processor_time(daemon.client.status().pid);
    Ok(time.context("cannot read a daemon's processor time")?.as_secs_f64())
}

pub fn size(bench: &Bench) -> Result<Vec<Row>> {
    let count = bench.daemons;
    let guest = Blueprint { label: format!("probe, with {count} daemons"), ..usual(bench, false) };
    let fleet = Fleet::new(bench, count)?;
    let daemons = fleet.start_all()?;
    let totals = || -> Result<[f64; 2]> {
        let total = |of: fn(&Daemon) -> Result<f64>| daemons.iter().map(of).sum::<Result<f64>>();
        Ok([total(bucket_requests)?, total(cpu_seconds)?])
    };
    let row = |name, window: &dyn Fn() -> Result<()>| -> Result<Row> {
        window()?;
        let mut rates = Vec::new();
        for _ in 0..bench.samples(5) {
            let (began, before) = (Instant::now(), totals()?);
            let seconds = window().map(|()| began.elapsed().as_secs_f64())?;
            let after = totals()?;
            rates.push([0, 1].map(|of| (after[of] - before[of]) / seconds));
        }
        let mut row = bench.row(name, &guest, "requests/s", &Vec::from_iter(rates.iter().map(|it| it[0])));
        let [busy, _] = percentiles(rates.iter().map(|it| it[1]));
        let began = Instant::now();
        daemons[0].client.list()?;
        row.details = [
            ("listing_ms".into(), millis(began.elapsed())),
            ("daemon_cpu_percent".into(), 100.0 * busy / count as f64),
            ("daemon_mib".into(), own_mib(&daemons[0])?),
        ]
        .into();
        Ok(row)
    };
    let change = |place: usize| -> Result<()> {
        sleep(WINDOW * u32::try_from(place)? / u32::try_from(count)?);
        let client = &daemons[place].client;
        let id = client.create(&guest.options)?.id.to_string();
        client.pause(&id)?;
        Ok(client.remove(&id)?)
    };
    let change_on_all = || {
        thread::scope(|scope| {
            let changes = Vec::from_iter((0..count).map(|place| scope.spawn(move || change(place))));
            sleep(WINDOW);
            changes.into_iter().try_for_each(|change| change.join().expect("it does not panic"))
        })
    };
    let rest = || {
        sleep(WINDOW);
        Ok(())
    };
    Ok(vec![row("fleet-size-idle", &rest)?, row("fleet-size-busy", &change_on_all)?])
}
