//! The command line with an address and a key. `tests/linux/remote.rs` has the commands that need Linux.

use super::project;
use crate::common::Forkling;
use crate::common::tls::Certificate;

#[test]
fn commands_work_over_tls_and_leave_no_home_behind() {
    let (forkling, certificate) = (Forkling::for_probes("remote"), Certificate::new("IP:127.0.0.1"));
    let url = forkling.serve(&certificate.flags()).status().url.replace("http:", "https:");
    let mut remote = Forkling::new("remote-user");
    remote.environment = vec![("FORKLING_URL", url), ("FORKLING_KEY", project(&forkling, "a"))];
    remote.run(&["ls"]).refused("FORKLING_CA_FILE");
    remote.environment.push(("FORKLING_CA_FILE", certificate.authority.clone()));

    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("export").display().to_string();
    let id = remote.ok(&["create", "-t", "probe", "--name", "far"]);
    for line in [
        "checkpoint far --name point",
        "fork far",
        "rollback far point",
        "pause far",
        &format!("export far {file}"),
        &format!("import {file} --name again"),
        "resume again",
        "template build mine --from point",
        "template ls",
        "tree",
        "stats",
        "df",
        "logs far",
        "usage",
        "project ls",
    ] {
        remote.ok(&Vec::from_iter(line.split(' ')));
    }
    assert_eq!(remote.ok(&["ls", "-q"]).lines().count(), 3);
    assert!(remote.ok(&["events", "far"]).contains(&format!("{id} (far), by a-admin")));
    assert!(remote.ok(&["env"]).contains(&remote.environment[0].1));
    remote.run(&["stop"]).refused("default project");
    assert_eq!(forkling.ok(&["ls", "-q"]), "");
    assert!(!remote.home.path().exists());

    remote.environment[1].1 = "wrong".into();
    remote.run(&["ls"]).refused("key");
}
