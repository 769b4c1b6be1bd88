//! The log of events.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use forkling_engine::{EventOptions, State};

use super::{ok, run_as};
use crate::common::{Forkling, eventually};

#[test]
fn events_say_who_did_what_and_why_the_daemon_did_and_outlive_a_crash() {
    let forkling = Forkling::for_probes("events");
    let client = forkling.serve(&[]);
    let key = ok(&forkling, "key create backend");
    let run = |line: &str| run_as(&forkling, &key, line).ok();
    let parent = run("create -t probe --name parent");
    let child = run("fork parent");
    run(&format!("pause {child}"));
    ok(&forkling, &format!("rm {child}"));
    let idle = run("create -t probe --idle 1s");
    eventually("it was paused", || client.inspect(&idle).unwrap().state == State::Paused);
    forkling.kill_daemon();

    let events = forkling.serve(&[]).events(&EventOptions::default()).unwrap();
    assert!(events.is_sorted_by(|a, b| a.sequence < b.sequence));
    let about = |id: &str| Vec::from_iter(events.iter().filter(|event| event.subject == id));
    let deeds =
        |id| Vec::from_iter(about(id).into_iter().map(|event| (&*event.kind, event.actor.as_deref())));
    let backend = Some("backend");
    assert_eq!(
        deeds(&child),
        [("sandbox.forked", backend), ("sandbox.paused", backend), ("sandbox.removed", Some("home"))]
    );
    assert_eq!(about(&child)[0].source.as_ref(), Some(&parent));
    assert_eq!(deeds(&idle), [("sandbox.created", backend), ("sandbox.paused", None)]);
    assert_eq!(deeds(&parent), [("sandbox.created", backend), ("sandbox.interrupted", None)]);
    assert!(about(&idle)[1].reason.as_ref().unwrap().contains("idle"));
    let shown = ok(&forkling, "events parent");
    assert!(shown.lines().count() == 2 && shown.contains("(parent), by the daemon: "), "{shown}");
}

#[test]
fn a_follower_misses_nothing_through_a_restart() {
    let forkling = Forkling::for_probes("events-follow");
    forkling.serve(&[]);
    ok(&forkling, "volume create first");
    let mut follower = forkling.command(&["events", "-f"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut seen = Vec::from_iter(lines.next());
    ok(&forkling, "volume create second");
    seen.extend(lines.next());
    forkling.restart(&[]);
    ok(&forkling, "volume create third");
    seen.extend(lines.next());
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert_eq!(seen.join("\n"), ok(&forkling, "events"));
    assert!(seen[2].contains("volume.created") && seen[2].contains("(third)"), "{seen:?}");
}
