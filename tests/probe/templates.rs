//! Templates that users build, as far as they need no Linux.

use std::fs;

use crate::common::Forkling;
use crate::common::size::{by_speed, sized};
use crate::twin::{MIB, Twin};

#[test]
fn a_template_of_a_sandbox_keeps_its_memory_and_outlives_everything() {
    let forkling = Forkling::for_probes("templates");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 130 * MIB);
    twin.write(&client, 0, 500, 1);
    assert_eq!(forkling.ok(&["template", "build", "mine", "--from", &twin.id]), "mine");
    let first = twin.clone();
    twin.write(&client, 250, 500, 2);
    client.pause(&twin.id).unwrap();
    forkling.ok(&["template", "build", "mine:later", "--from", &twin.id]);
    let second = twin.clone();
    forkling
        .run(&["template", "build", "mine", "--from", &twin.id, "--cpus", "2"])
        .refused("will have its shape");
    forkling.run(&["template", "build", "mine", "--from", "nobody"]).refused("there is no sandbox");
    assert_eq!(client.list().unwrap().len(), 1);
    twin.check(&client, 0, 800);
    client.remove(&twin.id).unwrap();

    forkling.ok(&["gc"]);
    forkling.kill_daemon();
    let client = forkling.serve(&[]);
    forkling.ok(&["verify"]);
    let create =
        |template: &str, like: &Twin| Twin { id: forkling.ok(&["create", "-t", template]), ..like.clone() };
    let mut children = [create("mine", &first), create("mine:later", &second)];
    assert_eq!(client.inspect(&children[0].id).unwrap().shape.memory_bytes, 130 * MIB);
    forkling.run(&["create", "-t", "mine", "--memory", "1G"]).refused("so it has only 1 vCPU, 130 MiB");
    forkling.run(&["create", "-t", "mine:never"]).refused("has no tag \"never\"");
    let built = |row: &&serde_json::Value| row["kind"] == "built_template" && row["name"] == "mine";
    assert_eq!(forkling.json(&["df"])["holders"].as_array().unwrap().iter().filter(built).count(), 2);

    // A build goes with its last tag, and its sandboxes live on.
    forkling.ok(&["template", "tag", "mine:later", "default"]);
    assert!(forkling.ok(&["template", "ls"]).contains("default,later"));
    assert_eq!(client.templates().unwrap().len(), 1);
    create("mine", &second).check(&client, 0, 800);
    forkling.ok(&["template", "rm", "mine:later"]);
    assert_eq!(client.template("mine").unwrap().tags.len(), 1);
    forkling.ok(&["template", "rm", "mine"]);
    forkling.run(&["template", "rm", "mine"]).refused("there is no template");
    let client = forkling.restart(&[]);
    children.iter_mut().for_each(|child| child.check(&client, 0, 800));
    client.list().unwrap().iter().for_each(|info| client.remove(info.id.as_str()).unwrap());
    forkling.ok(&["gc"]);
    assert_eq!(forkling.stored().iter().filter(|name| name.ends_with(".checkpoint")).count(), 1);
}

#[test]
fn a_sandbox_can_be_made_while_its_template_is_replaced() {
    let forkling = Forkling::for_probes("templates-replaced");
    let client = forkling.serve(&[]);
    let twin = Twin::create(&client, 128 * MIB);
    let build = || forkling.ok(&["template", "build", "busy", "--from", &twin.id]);
    build();
    let mut options = forkling_engine::CreateOptions::default();
    (options.template, options.shape.memory_bytes) = ("busy".into(), 128 * MIB);
    std::thread::scope(|scope| {
        let rebuilds = scope.spawn(|| (0..by_speed(sized(20, 6), 4)).for_each(|_| drop(build())));
        while !rebuilds.is_finished() {
            client.remove(client.create(&options).unwrap().id.as_str()).unwrap();
        }
    });
    forkling.ok(&["verify"]);
}

#[test]
fn a_build_that_is_wrong_on_its_face_starts_no_daemon() {
    let (forkling, scratch) = (Forkling::for_probes("templates-refused"), tempfile::tempdir().unwrap());
    let folder = scratch.path().to_str().unwrap();
    let build = |arguments: &[&str]| forkling.run(&[&["template", "build"], arguments].concat());
    build(&["app", folder]).refused("Dockerfile: No such file");
    fs::write(scratch.path().join("Dockerfile"), "FROM scratch\n\nONBUILD RUN true\n").unwrap();
    build(&["app", folder]).refused("line 3");
    fs::write(scratch.path().join("Dockerfile"), "FROM scratch\n").unwrap();
    build(&["app", folder, "--target", "last"]).refused("no stage \"last\"");
    build(&["base", folder]).refused("Forkling's own");
    build(&["a b", folder]).refused("cannot be a name");
    build(&["app", folder, "--memory", "1M"]).refused("128 MiB to 64 GiB");
    build(&["app", "--image", "./nowhere.tar"]).refused("nowhere.tar");
    build(&["app"]).refused("--image");
    assert_eq!(forkling.ok(&["template", "ls", "--json"]), "[]");
    assert!(!forkling.home.path().exists());
}
