//! Checkpoints that users ask for.

use forkling_engine::State;

use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

#[test]
fn a_checkpoint_outlives_its_sandbox_and_can_be_forked() {
    let forkling = Forkling::for_probes("checkpoints");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    let first = Twin { id: forkling.ok(&["checkpoint", &twin.id, "--name", "first"]), ..twin.clone() };
    forkling.run(&["checkpoint", &twin.id, "--name", "first"]).refused("belongs to a checkpoint");
    forkling.run(&["create", "-t", "probe", "--name", "first"]).refused("belongs to a checkpoint");
    twin.write(&client, 250, 500, 2);
    client.pause(&twin.id).unwrap();
    let second = Twin { id: forkling.ok(&["checkpoint", &twin.id]), ..twin.clone() };
    client.remove(&twin.id).unwrap();

    let client = forkling.restart(&[]);
    let listed = forkling.json(&["ls", "--checkpoints"]);
    assert!(
        listed[0]["name"] == "first" && listed[1]["id"] == *second.id && listed[1]["durable"] == true,
        "{listed}"
    );
    let mut children = [&first, &second].map(|checkpoint| checkpoint.fork(&client, 1).remove(0));
    forkling.ok(&["rm", "first", &second.id[..12]]);
    forkling.ok(&["gc"]);
    let client = forkling.restart(&[]);
    children.iter_mut().for_each(|child| child.check(&client, 0, 800));
    assert_eq!(forkling.ok(&["ls", "--checkpoints", "--json"]), "[]");
}

#[test]
fn an_interrupted_sandbox_goes_back_to_its_last_durable_checkpoint() {
    let forkling = Forkling::for_probes("fall-back");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 500, 1);
    let (id, mut then) = (forkling.ok(&["checkpoint", &twin.id]), twin.clone());
    twin.write(&client, 0, 500, 2);
    eventually("it became durable", || client.checkpoints().unwrap()[0].durable);
    forkling.kill_daemon();

    let client = forkling.serve(&[]);
    let info = client.inspect(&twin.id).unwrap();
    assert_eq!((info.state, info.checkpoint.id), (State::Interrupted, id));
    client.resume(&twin.id).unwrap();
    then.check(&client, 0, 500);
}
