//! A real S3 server, and for each daemon a line to it that a test can watch and cut.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use forkling_bench::Minio;
use forkling_bucket::Bucket;

use super::Forkling;

pub const INSTALLED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/minio/bin");

pub struct S3 {
    pub server: Minio,
    pub bucket: Bucket,
}

#[derive(Default)]
pub struct Line {
    pub is_cut: AtomicBool,
    /// Every third answer is lost with its connection, after the server has done what was asked.
    pub loses_answers: AtomicBool,
    answers: AtomicU64,
    /// Bytes to the server, and from it.
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// Unless this is 0, the line holds back what is sent beyond it.
    pub stalls_at: AtomicU64,
    /// The first line of each GET.
    pub requests: Mutex<Vec<String>>,
}

impl S3 {
    pub fn start() -> Self {
        let program = Some(Path::new(INSTALLED).join("minio")).filter(|path| path.exists());
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let server = Minio::start(&program.unwrap_or_else(|| "minio".into()), scratch).unwrap();
        Self { bucket: Bucket::new(server.store()).unwrap(), server }
    }

    pub fn with_times(lease: u32, grace: u32) -> Self {
        let (s3, terms) = (
            Self::start(),
            serde_json::json!({ "version": 1, "id": "test", "lease_seconds": lease, "grace_seconds": grace }),
        );
        s3.bucket.put("forkling.json", terms.to_string().into()).unwrap();
        s3
    }

    /// From now on, the home's daemons use this store.
    pub fn connect(&self, forkling: &mut Forkling) -> Arc<Line> {
        let (line, server) = (Arc::<Line>::default(), self.server.address);
        let own = line.clone();
        self.point(
            forkling,
            listen(move |near| {
                let Ok(far) = TcpStream::connect(server) else { return };
                thread::scope(|scope| {
                    scope.spawn(|| own.carry(&far, &near, false));
                    own.carry(&near, &far, true);
                });
            }),
        );
        line
    }

    pub fn point(&self, forkling: &mut Forkling, endpoint: SocketAddr) {
        forkling.environment.extend(self.server.variables(endpoint));
        forkling
            .environment
            .extend([("FORKLING_STORE", self.server.store().url()), ("NO_PROXY", "*".into())]);
    }

    pub fn bytes_in(&self, folder: &str) -> u64 {
        self.bucket.list(folder).unwrap().iter().map(|found| found.size).sum()
    }
}

/// Serves each connection on a thread of its own, for as long as the test program lives.
pub fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> SocketAddr {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let serve = &serve;
        thread::scope(|scope| {
            listener.incoming().flatten().for_each(|stream| _ = scope.spawn(move || serve(stream)))
        });
    });
    address
}

impl Line {
    pub fn is_stalled(&self) -> bool {
        (1..=self.sent.load(SeqCst)).contains(&self.stalls_at.load(SeqCst))
    }

    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream, is_upward: bool) {
        let (mut bytes, _) = (vec![0; 1 << 16], to.set_nodelay(true));
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            super::eventually("the line went on", || !is_upward || !self.is_stalled());
            if is_upward { &self.sent } else { &self.received }.fetch_add(len as u64, SeqCst);
            if is_upward && bytes.starts_with(b"GET ") {
                let first = bytes[..len].split(|byte| *byte == b'\r').next().unwrap();
                self.requests.lock().unwrap().push(String::from_utf8_lossy(first).into());
            }
            let is_lost = self.loses_answers.load(SeqCst)
                && bytes.starts_with(b"HTTP/")
                && self.answers.fetch_add(1, SeqCst).is_multiple_of(3);
            if is_lost || self.is_cut.load(SeqCst) || to.write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        let _ = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
    }
}
