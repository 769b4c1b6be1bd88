//! The requests that a create and a resume make to a bucket with few paused sandboxes, and to one with many.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkling_bucket::Bucket;
use forkling_engine::{BuildOptions, Source};
use serde_json::Value;

use super::daemons::{Fleet, bucket_requests, filled, own_mib, ping};
use crate::probe_rows::usual;
use crate::remote_rows::in_parallel;
use crate::row::{Figures, percentiles};
use crate::subject::{Blueprint, Vm};
use crate::{Bench, Row};

const FEW: usize = 100;
const FILLED_PAGES: u64 = 64;
/// Long enough for the record, its announcement and its event, which follow the answer.
const AFTERMATH: Duration = Duration::from_millis(300);

struct Outcome {
    creates: Vec<f64>,
    resumes: Vec<f64>,
    details: Figures,
}

fn id_of(number: usize) -> String {
    format!("{number:020}")
}

/// Pauses one real sandbox, and copies its record under other ids, as if they were its forks. Gives its state.
fn fill_bucket(fleet: &Fleet, guest: &Blueprint, count: usize) -> Result<Vm> {
    let maker = fleet.start(0, "maker")?;
    let vm = filled(&maker.client, &guest.options, FILLED_PAGES)?;
    maker.client.pause(&vm.id)?;
    let mut template = BuildOptions::default();
    (template.name, template.source) = ("mine".into(), Some(Source::Sandbox(vm.id.clone())));
    maker.client.build_template(&template, |_| ())?;
    maker.stop()?;
    let bucket = Bucket::new(fleet.store.clone())?;
    let (record, _) =
        bucket.get(&format!("records/sandboxes/{}", vm.id), 1 << 20)?.context("it has no record")?;
    let record = String::from_utf8(record)?;
    let copy = |number: &usize| {
        let id = id_of(*number);
        Ok(bucket.put(&format!("records/sandboxes/{id}"), record.replace(&vm.id, &id).into()).map(drop)?)
    };
    in_parallel(&Vec::from_iter(1..count), copy).map(|()| vm)
}

fn measure(bench: &Bench, guest: &Blueprint, count: usize) -> Result<Outcome> {
    let fleet = Fleet::new(bench, 1)?;
    let vm = fill_bucket(&fleet, guest, count)?;
    let mut details = Figures::new();
    let mut note_time =
        |name: &str, began: Instant| details.insert(name.to_owned(), began.elapsed().as_secs_f64());
    let began = Instant::now();
    let first = fleet.start(0, "new")?;
    while first.request("GET /v2/sandboxes?limit=1", "")? == "[]" {
        sleep(AFTERMATH);
    }
    note_time("new_home_to_first_listing_s", began);
    first.stop()?;
    let began = Instant::now();
    let daemon = fleet.start(0, "new")?;
    note_time("restart_s", began);
    let began = Instant::now();
    daemon.request("GET /v2/sandboxes?limit=100", "")?;
    note_time("listing_s", began);
    details.insert("daemon_mib".into(), own_mib(&daemon)?);
    ensure!(daemon.client.list()?.len() == count, "not all sandboxes are listed");

    let requests_of = |work: &dyn Fn() -> Result<()>| -> Result<f64> {
        let before = bucket_requests(&daemon)?;
        work()?;
        sleep(AFTERMATH);
        Ok(bucket_requests(&daemon)? - before)
    };
    let create = || {
        let made: Value = serde_json::from_str(
            &daemon.request("POST /sandboxes", r#"{"templateID": "mine", "timeout": 3600}"#)?,
        )?;
        ping(
            &daemon.client,
            &mut Vm { id: made["sandboxID"].as_str().context("it has no id")?.into(), ..vm.clone() },
        )
    };
    let (mut creates, mut resumes) = (Vec::new(), Vec::new());
    // The first of each also fetches the layers.
    for number in 1..=(bench.samples(11) + 1).min(count - 1) {
        creates.push(requests_of(&create)?);
        resumes.push(requests_of(&|| {
            daemon.client.resume(&id_of(number))?;
            ping(&daemon.client, &mut Vm { id: id_of(number), ..vm.clone() })
        })?);
    }
    Ok(Outcome { creates: creates.split_off(1), resumes: resumes.split_off(1), details })
}

pub fn scale(bench: &Bench) -> Result<Vec<Row>> {
    ensure!(bench.paused >= FEW, "--paused takes at least {FEW}");
    let label = format!("probe, with {} paused sandboxes in the bucket", bench.paused);
    let guest = Blueprint { label, ..usual(bench, false) };
    let [few, many] = [measure(bench, &guest, FEW)?, measure(bench, &guest, bench.paused)?];
    let row = |name, many: &[f64], few: &[f64]| {
        let mut row = bench.row(name, &guest, "requests", many);
        row.compare_with("Forkling with 100", percentiles(few.iter().copied()), Figures::new());
        row
    };
    let mut create = row("fleet-scale-create", &many.creates, &few.creates);
    create.details.extend(few.details.into_iter().map(|(name, value)| (format!("peer_{name}"), value)));
    create.details.extend(many.details);
    Ok(vec![create, row("fleet-scale-resume", &many.resumes, &few.resumes)])
}
