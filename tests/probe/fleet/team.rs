//! Keys, projects, quotas, secrets, volumes, events and webhooks hold across daemons.

use std::fs;
use std::net::TcpListener;
use std::thread;

use forkling_engine::{ErrorKind, EventOptions, ReportOptions, VolumeOptions};

use crate::common::eventually;
use crate::common::fleet::{Fleet, Member};
use crate::team::webhooks::receive;
use crate::team::{ok, project, request, run_as};
use crate::twin::{MIB, Twin};

#[test]
fn what_one_daemon_is_told_all_know_at_once_and_the_bucket_has_no_secret_in_the_clear() {
    let fleet = Fleet::new("shared-team");
    let [a, b] = fleet.members(&[]);
    let key = project(&a.forkling, "web");
    let run = |member: &Member, line: &str| run_as(&member.forkling, &key, line);
    let user = run(&b, "key create backend").ok();
    run(&a, "secret set token --host example.com").ok();
    assert!(run(&b, "secret ls").ok().contains("example.com"));
    for found in fleet.s3.bucket.list("team").unwrap() {
        let (bytes, _) = fleet.s3.bucket.get(&format!("team/{}", found.name), 1 << 20).unwrap().unwrap();
        assert!(
            !["a value of", "backend", "example"]
                .iter()
                .any(|word| String::from_utf8_lossy(&bytes).contains(word))
        );
    }
    let mut twin = Twin::create(&a.with_key(&user), 128 * MIB);
    twin.write(&b.with_key(&user), 0, 2000, 1);
    assert_eq!(b.inspect(&twin.id).unwrap_err().kind(), ErrorKind::NotFound, "it is another project's");
    run(&b, "key revoke backend").ok();
    assert_eq!(request(&a.status().url, Some(&user), "GET /v2/sandboxes", "").0, 401);

    let file = fleet.shared.path().join("file");
    fs::write(&file, vec![7; 700 << 10]).unwrap();
    run(&a, "volume create data --size 1M").ok();
    run(&b, &format!("volume cp {} data:/first", file.display())).ok();
    eventually("the other counted it", || a.with_key(&key).volumes().unwrap()[0].used_bytes > 700 << 10);
    let second = format!("volume cp {} data:/second", file.display());
    run(&a, &second).refused("full");
    run(&b, "volume set data --size 2M").ok();
    run(&a, &second).ok();

    // All of it outlasts every home.
    b.with_key(&key).pause(&twin.id).unwrap();
    [a, b].into_iter().for_each(|member| _ = member.forkling.ok(&["drain"]));
    let c = fleet.member(2, &[]);
    assert!(run(&c, "secret ls").ok().contains("token") && run(&c, "volume ls data").ok().contains("second"));
    let report = c.with_key(&key).report(&ReportOptions::default()).unwrap().remove(0);
    assert!(report.cpu_seconds > 0.0 && (7 * MIB..10 * MIB).contains(&report.stored_bytes), "{report:?}");
    assert!(run(&c, "events").ok().contains("key.revoked"));

    [format!("rm {}", twin.id), "volume rm data".to_owned()].iter().for_each(|line| _ = run(&c, line).ok());
    ok(&c.forkling, "project rm web");
    let again = c.with_key(&project(&c.forkling, "web"));
    assert_eq!(
        Vec::from_iter(again.events(&EventOptions::default()).unwrap().iter().map(|it| it.sequence)),
        [1]
    );
    assert_eq!(again.report(&ReportOptions::default()).unwrap()[0].cpu_seconds, 0.0);
}

#[test]
fn starts_that_race_on_all_daemons_fill_a_quota_and_do_not_pass_it() {
    let fleet = Fleet::new("shared-quota");
    let members: [Member; 3] = fleet.members(&[]);
    let key = project(&members[0].forkling, "small");
    let create = |member: &Member| run_as(&member.forkling, &key, "create -t probe");
    let first = members.each_ref().map(|member| create(member).ok());
    ok(&members[1].forkling, "project set small --running 7");
    let made = thread::scope(|scope| {
        let racers =
            Vec::from_iter(members.iter().cycle().take(12).map(|member| scope.spawn(|| create(member))));
        racers.into_iter().map(|racer| racer.join().unwrap()).filter(|outcome| outcome.code == 0).count()
    });
    assert_eq!(made, 4);
    create(&members[2]).refused("a quota of 7 running sandboxes");
    members[0].with_key(&key).remove(&first[1]).unwrap();
    create(&members[2]).ok();
    // A hand-over needs no place of its own.
    members[0].forkling.ok(&["drain"]);
    assert_eq!(members[1].daemons().unwrap().iter().map(|daemon| daemon.running).sum::<usize>(), 7);

    ok(&members[1].forkling, "project set small --rate 0");
    for member in &members[1..] {
        assert_eq!(request(&member.status().url, Some(&key), "GET /v2/sandboxes", "").0, 429);
    }
}

#[test]
fn every_daemon_has_the_same_events_and_a_webhook_gets_each_through_the_loss_of_its_daemon() {
    let fleet = Fleet::new("shared-events");
    let receiver = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = receiver.local_addr().unwrap().port();
    let members: [Member; 3] = fleet.members(&[&format!("--webhook-target=localhost:{port}")]);
    let added = ok(&members[0].forkling, &format!("webhook add http://127.0.0.1:{port}/ --event created"));
    let (_, secret) = added.split_once('\n').unwrap();
    thread::scope(|scope| {
        for member in &members {
            scope.spawn(|| (0..4).for_each(|_| member.remove(&Twin::create(member, 128 * MIB).id).unwrap()));
        }
    });
    let logs = members.each_ref().map(|member| {
        let events = member.events(&EventOptions::default()).unwrap();
        Vec::from_iter(events.into_iter().map(|event| (event.sequence, event.kind, event.subject)))
    });
    assert!(logs[0] == logs[1] && logs[0] == logs[2], "{logs:#?}");
    assert_eq!(Vec::from_iter(logs[0].iter().map(|event| event.0)), Vec::from_iter(1..=25));

    let mut created =
        logs[0].iter().filter(|event| event.1 == "sandbox.created").map(|event| event.2.as_str());
    created.by_ref().take(11).for_each(|id| assert_eq!(receive(&receiver, secret, 200)["sandbox_id"], id));
    let last = receive(&receiver, secret, 500);
    assert_eq!(last["sandbox_id"], created.next().unwrap());
    eventually("all showed the failure", || {
        members.iter().all(|it| ok(&it.forkling, "webhook ls").contains("answered 500"))
    });
    drop((members, receiver));
    let receiver = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let _next = fleet.member(3, &[&format!("--webhook-target=localhost:{port}")]);
    assert_eq!(receive(&receiver, secret, 200), last);
}

#[test]
fn of_volumes_made_at_once_under_one_name_only_one_is_acknowledged() {
    let fleet = Fleet::new("volume-race");
    let members: [Member; 3] = fleet.members(&[]);
    for round in 0..5 {
        let mut options = VolumeOptions::default();
        options.name = format!("data-{round}");
        let made = thread::scope(|scope| {
            let racers = members.each_ref().map(|any| scope.spawn(|| any.create_volume(&options)));
            Vec::from_iter(racers.into_iter().filter_map(|racer| Some(racer.join().unwrap().ok()?.id)))
        });
        assert!(members.iter().all(|any| made == [any.volumes().unwrap().remove(round).id]), "{made:?}");
    }
}

#[test]
fn a_project_is_not_removed_while_a_daemon_that_may_have_its_things_is_silent() {
    let fleet = Fleet::new("silent");
    let [a, b] = fleet.members(&[]);
    let key = project(&a.forkling, "web");
    let logs = b.forkling.home.path().join("build-logs/web");
    fs::create_dir_all(&logs).unwrap();
    b.forkling.kill_daemon();
    run_as(&a.forkling, "", "project rm web").refused("does not answer");
    b.start_again();
    b.forkling.ok(&["stop"]);
    ok(&a.forkling, "project rm web");
    b.start_again();
    assert!(!logs.exists() && request(&b.status().url, Some(&key), "GET /v2/sandboxes", "").0 == 401);
}
