//! Cached builds, driven with small shell commands in place of compilers.

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::Path;
use std::sync::mpsc;

use forkling_guest_kernel::cache::{self, Job, Progress, Shelf, Step};

fn step() -> Step {
    Step { name: "testing", span: 0.0..0.5, lines: 2 }
}

/// What is left once the scratch folder has been deleted. The limit only turns a hang into a failure.
fn files(folder: &Path) -> Vec<String> {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while folder.join("trash").exists() && std::time::Instant::now() < deadline {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_build_is_found_by_its_recipe_only_once_it_is_published() {
    let cache = tempfile::tempdir().unwrap();
    let shelf = Shelf::new(cache.path(), "thing", &["recipe"]);
    let fractions = RefCell::new(Vec::new());
    let record = |progress: Progress| fractions.borrow_mut().push(progress.fraction);
    let mut job = Job::start(&shelf, &record).unwrap();
    job.run(step(), &["sh", "-c", "seq 3; echo result > out"]).unwrap();
    assert_eq!(shelf.latest(), None);

    let built = job.publish("out", "thing-1").unwrap();
    assert_eq!(fs::read_to_string(&built).unwrap(), "result\n");
    assert_eq!(shelf.latest(), Some(built));
    assert_eq!(Shelf::new(cache.path(), "thing", &["another recipe"]).latest(), None);
    assert_eq!(*fractions.borrow(), [0.0, 0.25, 0.5, 0.5, 1.0]);
}

#[test]
fn a_failed_step_shows_its_last_words_and_leaves_only_the_log() {
    let cache = tempfile::tempdir().unwrap();
    let held = cache.path().join("held");
    let shelf = Shelf::new(cache.path(), "thing", &[]);
    let mut job = Job::start(&shelf, &|_| {}).unwrap();
    let script = "exec 4>$0; flock 4; sleep 600 >/dev/null 2>&1 & seq 100; echo out of cheese >&2; exit 3";
    let error = job.run(step(), &["sh", "-c", script, held.to_str().unwrap()]).unwrap_err().to_string();
    drop(job);

    assert!(error.starts_with("testing failed") && error.ends_with("100\nout of cheese"), "{error}");
    assert_eq!(files(&cache.path().join("thing")), ["build.log", "lock"]);
    // The stray `sleep` holds this lock for as long as it lives.
    File::open(held).unwrap().lock().unwrap();
}

#[test]
fn a_second_build_waits_for_the_first_and_finds_its_result() {
    let cache = tempfile::tempdir().unwrap();
    let shelf = &Shelf::new(cache.path(), "thing", &[]);
    let first = Job::start(shelf, &|_| {}).unwrap();
    std::thread::scope(|scope| {
        let (sender, steps) = mpsc::channel();
        let second = scope.spawn(move || {
            let report = |progress: Progress| sender.send(progress.step).unwrap();
            let _job = Job::start(shelf, &report).unwrap();
            shelf.latest()
        });
        assert_eq!(steps.recv().unwrap(), "waiting for another build");
        first.write("out", "result").unwrap();
        let built = first.publish("out", "thing-1").unwrap();
        assert_eq!(second.join().unwrap(), Some(built));
    });
}

#[test]
fn a_missing_tool_is_named_with_the_command_that_installs_it() {
    let error =
        cache::require(cache::missing(&[("sh", "dash"), ("no-such-tool", "its-package")])).unwrap_err();
    assert_eq!(error.to_string(), "cannot find no-such-tool; run `sudo apt-get install its-package`");
}

#[test]
fn a_tarball_that_is_not_a_recent_linux_is_refused() {
    for (makefile, reason) in
        [("all:\n", "no Linux source tree"), ("VERSION = 5\nPATCHLEVEL = 15\n", "5.15 is older")]
    {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("tree")).unwrap();
        fs::write(folder.path().join("tree/Makefile"), makefile).unwrap();
        assert!(
            cache::command("tar")
                .args(["-cf", "source.tar", "tree"])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );

        let error =
            forkling_guest_kernel::build(folder.path(), Some(&folder.path().join("source.tar")), &|_| {})
                .unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
        assert_eq!(forkling_guest_kernel::cached(folder.path()), None);
        assert_eq!(files(&folder.path().join("kernel")), ["build.log", "lock"]);
    }
}
