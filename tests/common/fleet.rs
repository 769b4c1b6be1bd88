//! Daemons with separate homes that are one fleet, on loopback and one real S3 server.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use forkling_server::Client;
use tempfile::TempDir;

use super::s3::{Line, S3};
use super::{Forkling, eventually};

pub const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";
const MOST_DAEMONS: usize = 4;

pub struct Fleet {
    pub s3: S3,
    /// Has the secret, the key and the volumes.
    pub shared: TempDir,
    name: String,
    ports: [u16; MOST_DAEMONS],
}

/// Dropping it kills the daemon and deletes its home.
pub struct Member {
    pub forkling: Forkling,
    pub client: Client,
    pub line: Arc<Line>,
    pub flags: Vec<String>,
    /// Its name in the fleet.
    pub name: String,
}

impl Deref for Member {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// One below those that the kernel gives out by itself, so that it stays free until its daemon starts.
fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + u16::try_from(std::process::id() % 40).unwrap() * 500;
    let ports = std::iter::repeat_with(|| first + NEXT.fetch_add(1, SeqCst));
    ports.into_iter().find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).unwrap()
}

impl Fleet {
    pub fn on(s3: S3, name: &str) -> Self {
        let shared = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // As Notepad saves it.
        fs::write(shared.path().join("secret"), format!("\u{feff}{name:x<40}\r\n")).unwrap();
        fs::write(shared.path().join("key"), KEY).unwrap();
        fs::create_dir(shared.path().join("volumes")).unwrap();
        Self { s3, shared, name: name.to_owned(), ports: [(); MOST_DAEMONS].map(|()| free_port()) }
    }

    pub fn new(name: &str) -> Self {
        Self::on(S3::start(), name)
    }

    /// What `serve` needs to be the daemon at `place`.
    pub fn flags(&self, place: usize) -> Vec<String> {
        let shared = self.shared.path().display();
        vec![
            format!("--port={}", self.ports[place]),
            format!("--peers={}", self.ports.map(|port| format!("localhost:{port}")).join(", ")),
            format!("--fleet-secret-file={shared}/secret"),
            format!("--key-file={shared}/key"),
            format!("--volumes={shared}/volumes"),
        ]
    }

    pub fn home(&self, place: usize) -> Forkling {
        Forkling::for_probes(&format!("{}-{place}", self.name))
    }

    /// Returns once it is ready.
    pub fn join(&self, mut forkling: Forkling, place: usize, options: &[&str]) -> Member {
        let line = self.s3.connect(&mut forkling);
        let flags =
            Vec::from_iter(self.flags(place).into_iter().chain(options.iter().map(|it| it.to_string())));
        let client = serve(&forkling, &flags);
        Member { name: client.daemons().unwrap().remove(0).daemon, forkling, client, line, flags }
    }

    pub fn member(&self, place: usize, options: &[&str]) -> Member {
        self.join(self.home(place), place, options)
    }

    pub fn members<const N: usize>(&self, options: &[&str]) -> [Member; N] {
        std::array::from_fn(|place| self.member(place, options))
    }
}

fn serve(forkling: &Forkling, flags: &[String]) -> Client {
    let client = forkling.serve(&Vec::from_iter(flags.iter().map(String::as_str)));
    eventually("it had found its peers", || is_ready(&client));
    client
}

pub fn is_ready(client: &Client) -> bool {
    let mut answer = String::new();
    let asked = TcpStream::connect(client.status().url.trim_start_matches("http://")).and_then(|mut link| {
        link.write_all(b"GET /ready HTTP/1.0\r\n\r\n").and_then(|()| link.read_to_string(&mut answer))
    });
    asked.is_ok() && answer.starts_with("HTTP/1.0 200")
}

impl Member {
    /// Starts a daemon on its home again. Its port and key are the same, so its client stays good.
    pub fn start_again(&self) {
        serve(&self.forkling, &self.flags);
    }

    /// The daemon that runs the sandbox, as this one tells it.
    pub fn runner_of(&self, sandbox: &str) -> String {
        let info = self.inspect(sandbox).unwrap();
        info.daemon.clone().unwrap_or_else(|| panic!("{info:#?}"))
    }
}
