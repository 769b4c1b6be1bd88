//! Drives the real `forkling` program on a home of its own.
#![allow(dead_code)] // Each test program uses its own part of this.

pub mod fleet;
pub mod python;
pub mod s3;
pub mod size;
pub mod tls;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use forkling_engine::{Home, KvmAbility, try_kvm};
use forkling_server::{Client, Status};
use rustix::process::{Pid, Signal, kill_process};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_forkling");

/// Waits for something that sends no event. The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(600);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn signal(pid: impl TryInto<i32>, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().ok().unwrap()).unwrap(), signal).unwrap();
}

/// The first word after `field:` in a process's status.
pub fn process_status(pid: impl std::fmt::Display, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next().map(str::to_owned)
}

pub fn has_ended(pid: impl std::fmt::Display) -> bool {
    process_status(pid, "State").is_none_or(|state| state == "Z" || state == "X")
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        thread::spawn(move || stdin.write_all(&input));
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// The output of a command that must have succeeded, without the last line break.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout.trim_end().to_owned()
    }

    /// The console that the error of a failed guest names.
    #[track_caller]
    pub fn kept_console(&self) -> String {
        let (_, path) = self.stderr.rsplit_once("its console is in ").unwrap_or_else(|| panic!("{self:#?}"));
        fs::read_to_string(path.trim_end()).unwrap()
    }

    /// Asserts that Forkling itself refused, with a message that has `cause` in it.
    #[track_caller]
    pub fn refused(self, cause: &str) {
        assert!(
            self.code == 125 && self.stderr.contains(cause) && self.stdout.is_empty(),
            "{cause:?} in {self:#?}"
        );
    }
}

/// Dropping it kills the home's daemon and deletes the home.
pub struct Forkling {
    pub home: Home,
    pub host: &'static str,
    pub environment: Vec<(&'static str, String)>,
    pub program: PathBuf,
    /// Runs every command as this user and group.
    pub user: Option<u32>,
}

impl Forkling {
    /// A fresh home, on the host that Linux guests need. `name` must be unique among all tests.
    pub fn new(name: &str) -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let _ = fs::remove_dir_all(&path);
        Self::at(path)
    }

    /// The same, with the default templates as `make test` booted them. Without those, it boots its own.
    pub fn with_templates(name: &str) -> Self {
        let (forkling, booted) = (Self::new(name), Path::new(env!("CARGO_TARGET_TMPDIR")).join("booted"));
        if booted.exists() {
            forkling.home.create().unwrap();
            let files = ["catalog.sqlite", "store"].map(|file| booted.join(file));
            Outcome::of(Command::new("cp").arg("-a").args(files).arg(forkling.home.path()), &[]).ok();
        }
        forkling
    }

    pub fn at(home: impl AsRef<Path>) -> Self {
        Self {
            home: Home::new(home).unwrap(),
            host: "auto",
            environment: Vec::new(),
            program: PROGRAM.into(),
            user: None,
        }
    }

    /// A fresh home for probe guests, which run on any KVM. Without one they use the emulated host too.
    /// Most of their tests pin ids, files or counts, so nothing saves itself unless a test asks.
    pub fn for_probes(name: &str) -> Self {
        let mut forkling = Self::new(name);
        forkling.environment.push(("FORKLING_RECOVERY_DELAY", "off".into()));
        forkling.prefer_native();
        forkling
    }

    /// Takes this machine's own KVM, even one that cannot run Linux.
    pub fn prefer_native(&mut self) {
        if !matches!(try_kvm(), KvmAbility::Unusable(_)) {
            self.host = "native";
        }
    }

    /// Lets guests reach the server at `address`, on loopback. Returns the address that it has for them.
    pub fn open_egress_to(&self, address: &str) -> String {
        let (_, port) = address.split_once(':').unwrap();
        self.home.create().unwrap();
        fs::write(self.home.path().join("config.toml"), format!("egress = ['localhost:{port}']")).unwrap();
        format!("host.forkling.internal:{port}")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        self.user.map(|user| command.uid(user).gid(user));
        command.args(arguments).env("FORKLING_HOME", self.home.path()).env("FORKLING_HOST", self.host);
        // No test may reach the store or the daemon of whoever runs it.
        let is_foreign = |name: &str| {
            ["AWS_", "GOOGLE_", "CLOUDSDK_"].iter().any(|start| name.starts_with(start))
                || ["KERNEL", "STORE", "URL", "KEY", "PROJECT"]
                    .contains(&name.strip_prefix("FORKLING_").unwrap_or_default())
        };
        std::env::vars()
            .filter(|(name, _)| is_foreign(name))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.envs(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"].map(|name| (name, "/dev/null")));
        command.envs(self.environment.iter().cloned());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments), &[])
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        self.run(arguments).ok()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    /// Starts a daemon that ends with this test program, however that ends.
    pub fn serve(&self, options: &[&str]) -> Client {
        self.try_to_serve(self.command(&[&["serve", "--tied"], options].concat()))
            .unwrap_or_else(|| panic!("{}", self.logged()))
    }

    /// Returns `None` if the daemon exits instead of getting ready.
    pub fn try_to_serve(&self, mut command: Command) -> Option<Client> {
        self.home.create().unwrap();
        let log = fs::File::options().append(true).create(true).open(self.log()).unwrap();

        // The daemon is tied to the thread that starts it.
        let daemon = thread::spawn(move || command.stderr(log).status().unwrap());
        eventually("the daemon got ready", || daemon.is_finished() || Status::of(&self.home).is_some());
        Client::of(&self.home).unwrap()
    }

    pub fn logged(&self) -> String {
        fs::read_to_string(self.log()).unwrap_or_default()
    }

    fn log(&self) -> PathBuf {
        self.home.path().join("daemon.log")
    }

    pub fn client(&self) -> Client {
        Client::of(&self.home).unwrap().expect("a daemon runs")
    }

    /// Stops the daemon and starts another, which has nothing in RAM.
    pub fn restart(&self, options: &[&str]) -> Client {
        self.ok(&["stop"]);
        self.serve(options)
    }

    pub fn kill_daemon(&self) {
        if let Some(status) = Status::of(&self.home) {
            // It may be dying already.
            let _ = kill_process(Pid::from_raw(status.pid.cast_signed()).unwrap(), Signal::KILL);
        }
        eventually("the daemon let go of the home", || !self.home.is_locked());
    }

    /// The names of the store's files, sorted.
    pub fn stored(&self) -> Vec<String> {
        let entries = fs::read_dir(self.home.path().join("store")).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The daemon's child processes: its workers, or QEMU.
    pub fn children(&self) -> Vec<u32> {
        let daemon = self.client().status().pid.to_string();
        let is_child = |pid: &u32| {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(1)) == Some(&daemon)
        };
        let pids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(is_child).collect()
    }
}

impl Drop for Forkling {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("daemon log:\n{}", self.logged());
        }
        self.kill_daemon();
        let _ = fs::remove_dir_all(self.home.path());
    }
}

/// SplitMix64, so that a seed names the same test on every machine and in every version.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.next() % limit
    }

    pub fn index(&mut self, len: usize) -> usize {
        usize::try_from(self.below(len as u64)).unwrap()
    }
}
