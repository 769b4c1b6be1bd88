//! An S3 server on loopback, for the benchmark and the tests.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use forkling_engine::StoreAddress;
use rustix::rand::{GetRandomFlags, getrandom};
use tempfile::TempDir;

const BUCKET: &str = "forkling";
const USER: &str = "forkling";
const START_TIME: Duration = Duration::from_secs(120);

/// Dropping it ends the server and deletes its data.
pub struct Minio {
    /// Where it listens.
    pub address: SocketAddr,
    program: PathBuf,
    data: TempDir,
    password: String,
    process: Option<Child>,
}

impl Minio {
    /// Runs `program` with its data under `scratch`, and returns once it answers.
    pub fn start(program: &Path, scratch: &Path) -> Result<Self> {
        let data = tempfile::tempdir_in(scratch)?;
        fs::create_dir_all(data.path().join("drive").join(BUCKET))?;
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let password = format!("{:032x}", u128::from_ne_bytes(random));
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut server = Self { address, program: program.to_owned(), data, password, process: None };
        server.restart().map(|()| server)
    }

    /// With the data that it had.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let log = self.data.path().join("log");
        let mut command = Command::new(&self.program);
        command
            .args(["server", "--quiet", "--address", &self.address.to_string()])
            .arg(self.data.path().join("drive"));
        command.env_clear().env("HOME", self.data.path());
        command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", &self.password)]);
        // Or it would ask its makers for news.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_CALLHOME_ENABLE", "off"), ("MINIO_BROWSER", "off")]);
        let started =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(fs::File::create(&log)?).spawn();
        let process =
            self.process.insert(started.with_context(|| format!("cannot run {}", self.program.display()))?);
        let deadline = Instant::now() + START_TIME;
        while !is_ready(self.address).unwrap_or(false) {
            if process.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("MinIO did not start: {}", fs::read_to_string(log)?);
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Ends it at once, and keeps its data.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    /// What a client needs to reach it at `endpoint`, which is its address or leads there.
    pub fn variables(&self, endpoint: SocketAddr) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL_S3", format!("http://{endpoint}")),
            ("AWS_ACCESS_KEY_ID", USER.into()),
            ("AWS_SECRET_ACCESS_KEY", self.password.clone()),
            ("AWS_REGION", "us-east-1".into()),
        ]
    }

    /// Its one bucket, with the credentials.
    pub fn store(&self) -> StoreAddress {
        let mut store: StoreAddress = format!("s3://{BUCKET}").parse().expect("it is a bucket's name");
        store.variables =
            BTreeMap::from(self.variables(self.address).map(|(name, value)| (name.to_owned(), value)));
        store
    }
}

fn is_ready(address: SocketAddr) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    let mut answer = String::new();
    stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nhost: localhost\r\n\r\n")?;
    stream.read_to_string(&mut answer).map(|_| answer.starts_with("HTTP/1.0 200"))
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.kill();
    }
}
