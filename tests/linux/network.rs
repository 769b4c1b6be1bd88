//! The way out of a guest, and the way in. What goes out runs in namespaces with no route to any real network.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Stdio;

use crate::common::{Forkling, Outcome};
use crate::shared::{FORKLING, Sandbox, share};
use crate::world::{in_namespaces, sdk_python};

const HELPERS: &str = r#"
import socket, os, ssl, threading
def dial(host, port=7007):
    return socket.create_connection((host, port), timeout=120)
def echoes(link, text=b"ping"):
    link.sendall(text)
    return link.recv(99) == text
def status(host):
    link = dial("files.test", 8080)
    link.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    return link.recv(12)[9:].decode()
def greets(name):
    return ssl._create_unverified_context().wrap_socket(dial("files.test", 443), server_hostname=name)
def outcome(call):
    try:
        return "open" if call() else "wrong"
    except OSError as error:
        return type(error).__name__
def tcp(*place):
    return outcome(lambda: echoes(dial(*place)))
def rcode(name):
    link = socket.socket(type=socket.SOCK_DGRAM)
    link.settimeout(120)
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    link.sendto(b"ab\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1", ("192.0.0.1", 53))
    return {0: "exists", 3: "absent"}[link.recv(512)[3] & 15]
def udp(*place):
    link = socket.socket(type=socket.SOCK_DGRAM)
    link.settimeout(120)
    return outcome(lambda: link.connect(place) or echoes(link))
"#;

#[test]
#[ignore = "slow"]
fn a_guest_reaches_what_the_operator_and_its_own_rules_allow_and_nothing_else() {
    in_namespaces(|files| {
        let forkling = Forkling::with_templates("network");
        forkling.home.create().unwrap();
        let config = "\u{feff}egress = [\r\n  'files.test', '*.files.test', # ours\r\n  'files.test:7007',\r\n  '10.9.0.0/16:7007',\r\n]\r\n";
        fs::write(forkling.home.path().join("config.toml"), config).unwrap();
        // These are mounted in /etc. Forty addresses do not fit in a plain datagram.
        let many = String::from_iter((100..140).map(|last| format!("203.0.113.{last} many.files.test\n")));
        fs::write(files.join("hosts"), format!("127.0.0.1 localhost\n2001:db8::1 six.files.test\n{many}"))
            .unwrap();
        fs::write(files.join("resolv.conf"), "nameserver 203.0.113.53\nsearch test\n").unwrap();
        let client = forkling.serve(&[]);
        let create = |options: &[&str]| {
            let id = forkling.ok(&[&["create", "-t", "base"], options].concat());
            forkling.ok(&["eval", &id, HELPERS]);
            id
        };
        let eval = |id: &str, code: &str| forkling.ok(&["eval", id, code]);
        let expect = |id: &str, cases: &[(&str, &str)]| {
            for (call, outcome) in cases {
                assert_eq!(eval(id, call), format!("'{outcome}'"), "{call}\n{}", forkling.ok(&["logs", id]));
            }
        };
        let (refused, unknown) = ("ConnectionRefusedError", "gaierror");

        let parent = create(&[]);
        expect(
            &parent,
            &[
                ("tcp('203.0.113.20')", refused),
                ("tcp('files.test')", "open"),
                (
                    "outcome(lambda: echoes(dial('files.test', 7008), b'SSH-2.0-x\\r\\n'))",
                    "ConnectionResetError",
                ),
                ("status('files.test')", "200"),
                ("status('other.test')", "403"),
                ("outcome(lambda: greets('files.test'))", "open"),
                ("outcome(lambda: greets('other.test'))", "ConnectionResetError"),
                ("udp('files.test', 7007)", "open"),
                ("tcp('files.test', 1)", refused),
                ("udp('files.test', 1)", refused),
                ("tcp('secret.other.test')", unknown),
                ("udp('203.0.113.53', 53)", refused),
                ("tcp('office.files.test')", "open"),
                ("tcp('10.9.0.5', 7008)", refused),
                ("tcp('metadata.files.test')", unknown),
                ("tcp('home.files.test')", unknown),
                ("rcode('note.files.test')", "exists"),
                ("rcode('six.files.test')", "exists"),
                ("rcode('missing.files.test')", "absent"),
                (
                    "str(len(socket.getaddrinfo('many.files.test', 1, socket.AF_INET, socket.SOCK_STREAM)))",
                    "40",
                ),
            ],
        );
        let queries = fs::read_to_string(files.join("dns.log")).unwrap();
        assert!(queries.contains("office.files.test") && !queries.contains("secret"), "{queries}");
        let logs = forkling.ok(&["logs", &parent]);
        for line in [
            "denied DNS for secret.other.test",
            "--egress 10.9.0.5:7008",
            "169.254.169.254, which is not public",
        ] {
            assert!(logs.contains(line), "{line} in {logs}");
        }
        let text = r"link = socket.socket(type=socket.SOCK_DGRAM)
link.sendto(b'ab\1\0\0\1\0\0\0\0\0\0\4note\5files\4test\0\0\x10\0\1', ('192.0.0.1', 53))
link.recv(512)[-5:]";
        assert_eq!(eval(&parent, text), "b'hello'");

        let work = "git clone -q http://files.test:8080/greet.git && cat greet/greet.py && \
            pip install -q --no-compile --trusted-host files.test -i http://files.test:8080/simple greet && python3 -m greet";
        assert_eq!(
            forkling.ok(&["exec", &parent, "--", "sh", "-c", work]),
            "print(\"installed\")\ninstalled"
        );

        // Far more than the buffers hold, both ways at once, and on after one side has closed.
        let bulk = "data, link = os.urandom(8 << 20), dial('files.test')
threading.Thread(target=lambda: (link.sendall(data), link.shutdown(socket.SHUT_WR))).start()
link.makefile('rb').read() == data";
        assert_eq!(eval(&parent, bulk), "True");

        // The child only waits, and so sends nothing that could draw a refusal.
        eval(&parent, "kept = dial('files.test'); echoes(kept)");
        let child = forkling.ok(&["fork", &parent]);
        let cut = ("outcome(lambda: kept.recv(1))", "ConnectionResetError");
        expect(&child, &[cut, ("tcp('203.0.113.10')", "open")]);
        expect(&parent, &[("outcome(lambda: echoes(kept))", "open")]);
        forkling.ok(&["pause", &parent]);
        expect(&parent, &[cut, ("tcp('files.test')", "open")]);

        let narrow = create(&["--allow", "files.test:7007, other.test"]);
        let narrow_child = forkling.ok(&["fork", &narrow]);
        let cases = [
            ("tcp('files.test')", "open"),
            ("tcp('files.test', 7008)", refused),
            ("tcp('10.9.0.5')", refused),
        ];
        expect(&narrow_child, &cases);
        expect(&narrow, &[("tcp('other.test')", unknown), ("tcp('office.files.test')", unknown)]);
        assert!(forkling.ok(&["logs", &narrow]).contains("--allow office.files.test"));
        forkling.ok(&["rm", &child, &narrow, &narrow_child]);

        let port = client.status().url.rsplit(':').next().unwrap().to_owned();
        let opened = format!("public,0.0.0.0/0,localhost:7007,localhost:{port}");
        forkling.restart(&["--egress", &opened]);
        expect(
            &parent,
            &[
                ("tcp('other.test')", "open"),
                ("tcp('other')", unknown),
                ("tcp('203.0.113.10')", "open"),
                ("tcp('10.8.0.5')", refused),
                ("tcp('169.254.169.254')", refused),
                ("udp('169.254.169.254', 7007)", refused),
                ("tcp('203.0.113.1')", refused),
                ("tcp('10.0.2.2')", refused),
                ("tcp('host.forkling.internal')", "open"),
                ("tcp('host.forkling.internal', 7008)", refused),
                (&format!("tcp('host.forkling.internal', {port})"), refused),
            ],
        );
        assert!(forkling.ok(&["logs", &parent]).contains("that is the daemon"));

        let sdk = "from e2b import Sandbox
import sys
def reaches(sandbox, host):
    return sandbox.commands.run(f'(: </dev/tcp/{host}/7007) 2>/dev/null && echo yes || echo no').stdout.strip()
print(reaches(Sandbox.create('base', allow_internet_access=False), 'other.test'))
sandbox = Sandbox.connect(sys.argv[1])
sandbox.update_network({'allow_out': ['files.test:7007'], 'deny_out': ['0.0.0.0/0']})
print(reaches(sandbox, 'files.test'), reaches(sandbox, 'other.test'))";
        eval(&parent, "kept, allowed = dial('other.test'), dial('files.test')");
        let mut python = sdk_python(&forkling.client());
        assert_eq!(Outcome::of(python.args(["-c", sdk, &parent]), &[]).ok(), "no\nyes no");
        expect(&parent, &[cut, ("outcome(lambda: echoes(allowed))", "open")]);

        forkling.restart(&["--egress", "none"]);
        expect(&parent, &[("tcp('files.test')", unknown), ("tcp('203.0.113.10')", refused)]);
    });
}

#[test]
fn a_forwarded_port_reaches_a_server_that_was_forked_and_paused() {
    let _shared = share();
    let parent = Sandbox::base();
    parent.eval(
        "import socket, threading
def serve(server=socket.create_server(('127.0.0.1', 5432))):
    while True:
        with server.accept()[0] as link:
            link.sendall(link.makefile('rb').read() + socket.gethostname().encode())
threading.Thread(target=serve).start()",
    );
    let child = parent.fork(1).remove(0);
    let mut forward =
        FORKLING.command(&["forward", &child.0, "0:5432"]).stdout(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    child.pause();
    let (mut link, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    let talked = link
        .write_all(b"I am ")
        .and_then(|()| link.shutdown(Shutdown::Write))
        .and_then(|()| link.read_to_string(&mut answer));
    forward.kill().and_then(|()| forward.wait()).and(talked).unwrap();
    assert_eq!(answer, format!("I am {}", child.0));
    FORKLING.run(&["forward", &child.0, "http"]).refused("write PORT or LOCAL:PORT");
}
