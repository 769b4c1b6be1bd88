//! Secrets that a guest uses and never has.

use std::fs;

use crate::common::size::sized;
use crate::common::{Forkling, Outcome};
use crate::dockerfiles::has;
use crate::world::{in_namespaces, sdk_python};

const VALUE: &str = "w8d3q1zk-never-in-a-guest";
const PLACEHOLDER: &str = "${e2b.secrets.token}";

const CLIENTS: [(&str, &str); 3] = [
    ("curl", r#"curl -sS -H "Authorization: $TOKEN" https://files.test/curl"#),
    (
        "python",
        r#"python3 -c 'import os, urllib.request as web
request = web.Request("https://files.test/python", headers={"Authorization": os.environ["TOKEN"]})
print(web.urlopen(request).read().decode())'"#,
    ),
    (
        "node",
        r#"node -e 'const headers = {Authorization: process.env.TOKEN}
https.get("https://files.test/node", {headers}, answer => answer.pipe(process.stdout))'"#,
    ),
];

const SDK: &str = r#"from e2b import Sandbox, Secret
Secret.create("other", "set-by-a-rule-alone")
rule = {"transform": {"headers": {"Authorization": "Bearer " + Secret.fill("other")}}}
sandbox = Sandbox.create("base", network={"rules": {"other.test": [rule]}})
print(sandbox.commands.run("curl -sS https://other.test/rule", timeout=600).stdout)"#;

#[test]
#[ignore = "slow"]
fn only_its_own_host_gets_a_secret_and_no_guest_has_it() {
    in_namespaces(|files| {
        let mut forkling = Forkling::with_templates("secrets");
        forkling.environment.push(("SSL_CERT_FILE", files.join("authority.pem").display().to_string()));
        let client =
            forkling.serve(&["--egress", "files.test,*.files.test,other.test", "--log-level", "debug"]);
        let mut set = forkling.command(&["secret", "set", "token", "--host", "files.test,forged.files.test"]);
        assert_eq!(Outcome::of(&mut set, format!("{VALUE}\r\n").as_bytes()).ok(), PLACEHOLDER);
        let parent = forkling.ok(&["create", "-t", "base", "--secret", "TOKEN=token", "--log-network"]);
        let sh = |id: &str, script: &str| forkling.ok(&["exec", id, "--", "sh", "-ec", script]);
        let received = || {
            let log = fs::read_to_string(files.join("api.log")).unwrap();
            fs::write(files.join("api.log"), "").map(|()| log).unwrap()
        };

        for (name, script) in &CLIENTS[..sized(3, 1)] {
            assert_eq!(sh(&parent, script), "*".repeat(VALUE.len()));
            assert_eq!(received(), format!("files.test/{name} {VALUE}\n"));
        }

        let child = forkling.ok(&["fork", &parent]);
        forkling.ok(&["pause", &child]);
        let script = r#"get() { curl -s -o /dev/null -w '%{http_code} ' -H "Authorization: $TOKEN" "$@"; }
            get https://files.test/fork; get http://files.test/plain; get -k https://other.test/
            get https://forged.files.test/; get -H 'Host: other.test' https://files.test/
            get https://files.test/compressed"#;
        assert_eq!(sh(&child, script), "200 200 200 502 421 502");
        let expected = [
            ("files.test/fork", VALUE),
            ("files.test/plain", PLACEHOLDER),
            ("other.test/", PLACEHOLDER),
            ("files.test/compressed", VALUE),
        ];
        assert_eq!(received(), expected.map(|(place, sent)| format!("{place} {sent}\n")).concat());

        let reached = forkling.ok(&["events", "--network"]);
        assert!(
            reached.contains("reached TLS to files.test") && reached.contains("network.denied"),
            "{reached}"
        );
        let shown =
            [reached, forkling.logged(), forkling.ok(&["logs", &child]), forkling.ok(&["ls", "--json"])];
        assert!(!shown.concat().contains(VALUE));

        let mut python = sdk_python(&client);
        assert_eq!(Outcome::of(python.args(["-c", SDK]), &[]).ok(), format!("Bearer {}", "*".repeat(19)));
        assert_eq!(received(), "other.test/rule Bearer set-by-a-rule-alone\n");

        if sized(true, false) {
            // The export has the whole disk, and needs no guest to run.
            forkling.ok(&["stop"]);
            forkling.prefer_native();
            forkling.serve(&[]);
            let export = forkling.command(&["export", &parent, "-"]).output().unwrap();
            assert!(export.status.success());
            assert!(has(&export.stdout, PLACEHOLDER) && !has(&export.stdout, VALUE));
        }
    });
}
