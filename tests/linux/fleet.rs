//! A Linux guest with a secret and a volume, used through a daemon that does not run it, and then handed over.

mod long {
    use std::fs;

    use crate::common::fleet::Fleet;
    use crate::common::{Forkling, Outcome};
    use crate::world::{in_namespaces, sdk_python};

    const VALUE: &str = "w8d3q1zk-never-in-a-guest";

    /// A terminal, a signed URL, a large file both ways, and the page's WebSocket.
    const STREAMS: &str = r#"import base64, os, sys, urllib.request
from e2b import PtySize, Sandbox
from websockets.sync.client import connect
sandbox = Sandbox.connect(sys.argv[1], request_timeout=600)
terminal, shown = sandbox.pty.create(PtySize(24, 80), timeout=600), []
sandbox.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
terminal.wait(on_pty=shown.append)
assert b"42" in b"".join(shown), shown
noise = os.urandom(3 << 20)
sandbox.files.write("noise", noise, request_timeout=600)
assert urllib.request.urlopen(sandbox.download_url("noise")).read() == noise
key = base64.urlsafe_b64encode(os.environ["E2B_API_KEY"].encode()).decode().rstrip("=")
url = os.environ["E2B_API_URL"].replace("http", "ws") + f"/forkling/v1/sandboxes/{sys.argv[1]}/agent/websocket"
with connect(url, subprotocols=["forkling", f"key.{key}"], proxy=None, open_timeout=600) as page:
    assert page.ping().wait(600)"#;

    #[test]
    fn streams_secrets_and_volumes_work_through_a_peer_and_after_a_hand_over() {
        in_namespaces(|files| {
            let fleet = Fleet::new("linux-fleet");
            let [a, b] = [0, 1].map(|place| {
                let mut home = Forkling::with_templates(&format!("linux-fleet-{place}"));
                home.environment.push(("SSL_CERT_FILE", files.join("authority.pem").display().to_string()));
                fleet.join(home, place, &["--egress", "files.test"])
            });
            Outcome::of(
                &mut b.forkling.command(&["secret", "set", "token", "--host", "files.test"]),
                VALUE.as_bytes(),
            )
            .ok();
            b.forkling.ok(&["volume", "create", "data"]);
            let id =
                a.forkling.ok(&["create", "-t", "base", "--secret", "TOKEN=token", "--mount", "data:/data"]);
            assert_eq!(b.runner_of(&id), a.name);
            let sh = |script: &str| b.forkling.ok(&["exec", &id, "--", "sh", "-ec", script]);
            let send =
                |path: &str| sh(&format!(r#"curl -sS -H "Authorization: $TOKEN" https://files.test/{path}"#));
            send("before");
            let open_and_delete = "import os; x = open('/data/gone', 'w+'); x.write('open'); x.flush(); os.remove('/data/gone')";
            b.forkling.ok(&["eval", &id, open_and_delete]);
            Outcome::of(sdk_python(&b).args(["-c", STREAMS, &id]), &[]).ok();

            let other = b.forkling.ok(&["create", "-t", "base"]);
            assert_eq!(a.runner_of(&other), b.name);
            assert!(a.forkling.ok(&["diff", &other, &id, "/home"]).contains("noise"));

            a.forkling.ok(&["drain"]);
            assert_eq!(b.runner_of(&id), b.name);
            send("after");
            let received = fs::read_to_string(files.join("api.log")).unwrap();
            assert_eq!(received, format!("files.test/before {VALUE}\nfiles.test/after {VALUE}\n"));
            assert_eq!(b.forkling.ok(&["eval", &id, "x.seek(0); x.read()"]), "'open'");
            sh("echo moved >/data/note");
            assert!(b.forkling.ok(&["volume", "ls", "data"]).contains("note"));
        });
    }
}
