//! The filters and orders of `ls`.

use super::{ok, run_as};
use crate::common::Forkling;
use crate::twin::{MIB, Twin};

#[test]
fn ls_filters_sorts_and_shows_what_each_holds() {
    let forkling = Forkling::for_probes("listing");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    ok(&forkling, &format!("template build mine --from {}", twin.id));
    let [c, a, b] =
        ["c -t probe --label team=red", "a -t mine --label team=blue --label urgent=", "b -t probe"]
            .map(|flags| ok(&forkling, &format!("create --name {flags}")));
    ok(&forkling, "pause a");
    twin.write(&client, 0, 8192, 1);
    let large = &twin.id;
    for (flags, expected) in [
        ("--label team", vec![&c, &a]),
        ("--label team=red", vec![&c]),
        ("--label team --label urgent", vec![&a]),
        ("--state paused,exited", vec![&a]),
        ("--state running --reverse", vec![&b, &c, large]),
        ("-t mine", vec![&a]),
        ("--label team --sort name", vec![&a, &c]),
        ("--sort memory -n 1", vec![large]),
        ("--sort active -n 1", vec![large]),
        ("--label nobody", vec![]),
    ] {
        assert_eq!(Vec::from_iter(ok(&forkling, &format!("ls -q {flags}")).lines()), expected, "{flags}");
    }
    client.pause(large).unwrap();
    let usage = &forkling.json(&["ls", "--sort", "stored"])[0]["usage"];
    assert!(usage["stored_bytes"].as_u64() >= Some(16 * MIB) && usage["resident_bytes"] == 0, "{usage}");
    let table = ok(&forkling, "ls --label team=red");
    assert!(table.contains("RESIDENT") && table.ends_with("team=red"), "{table}");
    assert_ne!(run_as(&forkling, "", "ls --sort colour").code, 0);
}
