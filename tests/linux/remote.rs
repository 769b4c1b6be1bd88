//! The commands that need Linux, from another machine over TLS with a project's key.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::common::tls::Certificate;
use crate::common::{Forkling, Outcome, PROGRAM};
use crate::templates::{folder_of, text};

#[test]
#[ignore = "slow"]
fn exec_shell_cp_forward_and_builds_work_from_afar() {
    let (forkling, certificate) = (Forkling::with_templates("far"), Certificate::new("IP:127.0.0.1"));
    let url = forkling.serve(&certificate.flags()).status().url.replace("http:", "https:");
    forkling.ok(&["project", "create", "a"]);
    let key = forkling.ok(&["key", "create", "laptop", "--project", "a"]);
    let mut remote = Forkling::new("far-user");
    remote.environment = vec![
        ("FORKLING_URL", url),
        ("FORKLING_KEY", key),
        ("FORKLING_CA_FILE", certificate.authority.clone()),
    ];

    let id = remote.ok(&["create", "-t", "base"]);
    assert_eq!(
        Outcome::of(&mut remote.command(&["exec", "-i", &id, "wc", "-c"]), &[7; 1 << 20]).ok(),
        "1048576"
    );
    let folder = folder_of(&[("Dockerfile", b"FROM scratch\nCOPY note /note\n"), ("note", b"from afar")]);
    let here = text(folder.path());
    remote.ok(&["cp", &format!("{here}/note"), &format!("{id}:/tmp/note")]);
    remote.ok(&["cp", &format!("{id}:/tmp/note"), &format!("{here}/back")]);
    assert_eq!(fs::read_to_string(folder.path().join("back")).unwrap(), "from afar");

    let mut script = Command::new("script");
    script.args(["-qec", &format!("'{PROGRAM}' shell {id}"), "/dev/null"]).envs(remote.environment.clone());
    let terminal = Outcome::of(script.env("FORKLING_HOME", remote.home.path()), b"tty; exit 3\n");
    assert!(terminal.code == 3 && terminal.stdout.contains("/dev/pts/"), "{terminal:#?}");

    let serve = "import socket, threading
server = socket.create_server(('127.0.0.1', 5432))
threading.Thread(target=lambda: server.accept()[0].sendall(b'hello')).start()";
    remote.ok(&["eval", &id, serve]);
    let mut forward = remote.command(&["forward", &id, "0:5432"]).stdout(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let mut answer = String::new();
    let read = TcpStream::connect(address).and_then(|mut link| link.read_to_string(&mut answer));
    forward.kill().and_then(|()| forward.wait()).and(read).unwrap();
    assert_eq!(answer, "hello");

    remote.ok(&["template", "build", "mine", here]);
    let built = remote.ok(&["create", "-t", "mine"]);
    remote.ok(&["cp", &format!("{built}:/note"), &format!("{here}/built")]);
    assert_eq!(fs::read_to_string(folder.path().join("built")).unwrap(), "from afar");
    forkling.run(&["create", "-t", "mine"]).refused("mine");
    assert!(!remote.home.path().exists());
}
