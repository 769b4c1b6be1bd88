//! Volumes, as far as they need no guest.

use std::fs;

use super::{ok, request, run_as};
use crate::common::Forkling;

#[test]
fn files_go_in_and_out_within_the_size_and_outlive_a_crash() {
    let forkling = Forkling::for_probes("volumes");
    forkling.serve(&[]);
    let scratch = tempfile::tempdir().unwrap();
    let here = scratch.path().display();
    fs::create_dir_all(scratch.path().join("tree/empty")).unwrap();
    fs::write(scratch.path().join("tree/größe #1.txt"), "kept").unwrap();
    fs::write(scratch.path().join("large"), vec![7; 3 << 20]).unwrap();
    ok(&forkling, "volume create data --size 2M");
    run_as(&forkling, "", "volume create data").refused("exists");
    ok(&forkling, &format!("volume cp {here}/tree data:/"));
    let copy_large = format!("volume cp {here}/large data:/large");
    run_as(&forkling, "", &copy_large).refused("full");
    assert_eq!(forkling.json(&["volume", "ls", "data"]).as_array().unwrap().len(), 1);
    ok(&forkling, "volume set data --size 4M");
    ok(&forkling, &copy_large);
    run_as(&forkling, "", "volume set data --size 2M").refused("holds");
    let used = forkling.json(&["volume", "ls"])[0]["used_bytes"].clone();

    forkling.kill_daemon();
    let client = forkling.serve(&[]);
    assert_eq!(forkling.json(&["volume", "ls"])[0]["used_bytes"], used);
    ok(&forkling, &format!("volume cp data:/tree {here}/back"));
    assert_eq!(fs::read_to_string(scratch.path().join("back/größe #1.txt")).unwrap(), "kept");
    assert!(scratch.path().join("back/empty").is_dir());
    let outside = "GET /volumecontent/data/file?path=../../../key";
    let (status, answer) = request(&client.status().url, Some(client.key()), outside, "");
    assert!([400, 404].contains(&status), "{answer}");
    ok(&forkling, "volume rm data");
    assert_eq!(fs::read_dir(forkling.home.path().join("volumes")).unwrap().count(), 0);
}
