//! The benchmark runs, checks its answers and keeps its format. Its figures are no test's business.

use std::fs;

use rustix::process::Signal;

use crate::common::s3::S3;
use crate::common::{Forkling, eventually, signal};

#[test]
fn the_benchmark_prints_rows_and_draws_them() {
    let forkling = Forkling::for_probes("bench");
    let scratch = tempfile::tempdir().unwrap();
    let plot = scratch.path().join("plot.svg");
    let (folder, rows) = (scratch.path().to_str().unwrap(), "resume-hot,fork");
    let outcome = forkling.run(&[
        "bench",
        "--json",
        "--only",
        rows,
        "--samples",
        "2",
        "--filled",
        "2M",
        "--scratch",
        folder,
        "--plot",
        plot.to_str().unwrap(),
    ]);

    let rows: Vec<serde_json::Value> = serde_json::from_str(&outcome.ok()).unwrap();
    assert_eq!(
        rows.iter().map(|row| row["name"].as_str().unwrap()).collect::<Vec<_>>(),
        ["resume-hot", "fork"]
    );
    for row in &rows {
        let number = |name: &str| row[name].as_f64().unwrap();
        assert!(row["host"].is_string() && row["guest"] == "probe, 512 MiB with 2 MiB filled", "{row}");
        assert_eq!((row["unit"].as_str(), number("samples")), (Some("ms"), 2.0));
        assert!(0.0 < number("p50") && number("p50") <= number("p99"), "{row}");
        assert!(row.get("peer").is_none() && row.get("ratio").is_none(), "there is no peer: {row}");
        assert!(row["phases"]["restore"].is_number() && row["phases"]["answer"].is_number(), "{row}");
    }
    assert!(fs::read_to_string(plot).unwrap().contains(">resume-hot</text>"));
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1, "only the plot is left");
    forkling.run(&["bench", "--filled", "1G"]).refused("2 MiB to 448 MiB, not 1 GiB");
    forkling.run(&["bench", "--only", "warp"]).refused("there is no row \"warp\"");
}

#[test]
fn a_benchmark_that_is_stopped_or_killed_leaves_no_folder() {
    let forkling = Forkling::for_probes("bench-stopped");
    for stop in [Signal::TERM, Signal::KILL] {
        let scratch = tempfile::tempdir().unwrap();
        let mut command =
            forkling.command(&["bench", "--only", "resume-hot", "--samples", "100000", "--filled", "2M"]);
        let mut bench = command.arg("--scratch").arg(scratch.path()).spawn().unwrap();
        let folders = || fs::read_dir(scratch.path()).unwrap().flatten();
        eventually("it wrote a file", || {
            folders().any(|folder| fs::read_dir(folder.path()).is_ok_and(|mut files| files.next().is_some()))
        });
        signal(bench.id(), stop);
        assert!(!bench.wait().unwrap().success());
        eventually("its folder was removed", || folders().count() == 0);
    }
}

#[test]
#[ignore = "slow"]
fn the_remote_row_counts_what_it_fetched_and_leaves_the_bucket_empty() {
    let (s3, mut forkling) = (S3::start(), Forkling::for_probes("bench-remote"));
    s3.point(&mut forkling, s3.server.address);
    let rows = forkling.json(&[
        "bench",
        "--only",
        "resume-remote",
        "--samples",
        "1",
        "--filled",
        "2M",
        "--store",
        "s3://forkling/bench",
    ]);
    let [fetched, stored] =
        ["fetched_mib", "stored_mib"].map(|name| rows[0]["details"][name].as_f64().unwrap());
    assert!(rows[0]["name"] == "resume-remote" && 0.0 < fetched && fetched < stored, "{rows}");
    let number = |name: &str| rows[0][name].as_f64().unwrap();
    assert_eq!(rows[0]["peer"], "Forkling downloading everything first");
    assert!((number("ratio") - number("peer_p50") / number("p50")).abs() < 1e-6, "{rows}");
    assert!(s3.bucket.list("bench").unwrap().is_empty());

    let line =
        "bench --json --only resume-hot,resume-remote --samples 1 --filled 2M --store s3://no-such-bucket";
    let outcome = forkling.run(&Vec::from_iter(line.split(' ')));
    let finished: Vec<serde_json::Value> = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(outcome.code == 125 && finished.len() == 1 && finished[0]["name"] == "resume-hot", "{outcome:?}");
}

#[test]
#[ignore = "slow"]
fn the_fleet_rows_run_and_leave_the_bucket_empty() {
    let (s3, mut forkling) = (S3::start(), Forkling::for_probes("bench-fleet"));
    s3.point(&mut forkling, s3.server.address);
    let line = "bench --only fleet-forward,fleet-hand-over,fleet-forks,fleet-scale,fleet-size --samples 1 \
                --filled 4M --paused 300 --daemons 4 --store s3://forkling/bench";
    let rows = forkling.json(&Vec::from_iter(line.split(' ')));
    let rows = rows.as_array().unwrap();
    let names = rows.iter().map(|row| row["name"].as_str().unwrap().strip_prefix("fleet-").unwrap());
    assert_eq!(
        Vec::from_iter(names).join(" "),
        "forward forward-stream hand-over forks-1 forks-2 forks-3 scale-create scale-resume size-idle size-busy"
    );
    assert!(rows.iter().all(|row| row["p50"].as_f64() > Some(0.0)), "{rows:?}");
    assert!(s3.bucket.list("bench").unwrap().is_empty());
}
