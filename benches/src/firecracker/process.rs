//! One Firecracker process and its API socket.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use forkling_engine::{Recipe, Shape};
use serde_json::{Value, json};

use crate::clock::phase;

// A snapshot is a folder with these two files.
pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";

pub struct Process {
    child: Child,
    api: BufReader<UnixStream>,
    pub serial: Serial,
    /// The socket on which its vsock device is reached.
    pub vsock: PathBuf,
}

/// Firecracker reads serial input only from a pipe or a terminal.
#[derive(Clone)]
pub struct Serial(Arc<(PipeReader, PipeWriter)>);

impl Read for Serial {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0.0).read(buffer)
    }
}

impl Write for Serial {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.0.1).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Process {
    /// Returns once the API takes connections. Its sockets and its log start with `stem`, and the
    /// relative paths that it is given are in `folder`.
    pub fn start(program: &Path, folder: &Path, stem: &Path) -> Result<Self> {
        let socket = stem.with_extension("api");
        let log = stem.with_extension("log");
        let (stdin, input) = io::pipe()?;
        let (output, stdout) = io::pipe()?;
        let serial = Serial(Arc::new((output, input)));
        fs::write(&log, "")?;
        let mut child = Command::new(program)
            .args(["--no-seccomp", "--level", "Off", "--api-sock"])
            .arg(&socket)
            .arg("--log-path")
            .arg(&log)
            .current_dir(folder)
            .stdin(stdin)
            .stdout(stdout)
            .stderr(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot run {}", program.display()))?;
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let Ok(api) = UnixStream::connect(&socket) {
                let vsock = stem.with_extension("vsock");
                return Ok(Self { child, api: BufReader::new(api), serial, vsock });
            }
            if child.try_wait()?.is_some() || Instant::now() > deadline {
                let _ = child.kill().and_then(|()| child.wait());
                bail!("{} did not open its API socket; is it Firecracker?", program.display());
            }
            thread::sleep(Duration::from_micros(100));
        }
    }

    pub fn call(&mut self, method: &str, path: &str, body: &Value) -> Result<()> {
        let body = body.to_string();
        let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.api.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(self.api.read_line(&mut head)? > 0, "Firecracker exited during {method} {path}");
        }
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut answer = String::new();
        (&mut self.api).take(length.unwrap_or(0)).read_to_string(&mut answer)?;
        ensure!(head.starts_with("HTTP/1.1 2"), "Firecracker refused {method} {path}: {answer}");
        Ok(())
    }

    /// Starts the guest, with the devices that it has been given.
    pub fn boot(&mut self, shape: Shape, kernel: &Path, initrd: Option<&Path>, track: bool) -> Result<()> {
        let memory_mib = shape.memory_bytes >> 20;
        let machine =
            json!({ "vcpu_count": shape.cpus, "mem_size_mib": memory_mib, "track_dirty_pages": track });
        let source =
            json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": Recipe::COMMAND_LINE });
        self.call("PUT", "/machine-config", &machine)?;
        self.call("PUT", "/boot-source", &source)?;
        self.call("PUT", "/actions", &json!({ "action_type": "InstanceStart" }))
    }

    /// `state` is `Paused` or `Resumed`.
    pub fn set_state(&mut self, state: &str) -> Result<()> {
        self.call("PATCH", "/vm", &json!({ "state": state }))
    }

    /// Pauses the guest and saves it in `folder`. `kind` is `Full` or `Diff`.
    pub fn snapshot(&mut self, kind: &str, folder: &Path) -> Result<()> {
        let request = json!({
            "snapshot_type": kind,
            "snapshot_path": folder.join(STATE),
            "mem_file_path": folder.join(MEMORY),
        });
        phase("snapshot", || {
            self.set_state("Paused")?;
            self.call("PUT", "/snapshot/create", &request)
        })
    }

    /// Runs the snapshot in `folder`.
    pub fn load(&mut self, folder: &Path, track: bool, has_vsock: bool) -> Result<()> {
        let mut request = json!({
            "snapshot_path": folder.join(STATE),
            "mem_backend": { "backend_type": "File", "backend_path": folder.join(MEMORY) },
            "track_dirty_pages": track,
            "resume_vm": true,
        });
        if has_vsock {
            request["vsock_override"] = json!({ "uds_path": self.vsock });
        }
        phase("load", || self.call("PUT", "/snapshot/load", &request))
    }

    /// A stream to a vsock port of the guest.
    pub fn connect(&self, port: u32) -> Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.vsock)?;
        stream.write_all(format!("CONNECT {port}\n").as_bytes())?;
        // The guest says nothing before it is asked, so this reads no further than the line.
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line)?;
        ensure!(line.starts_with("OK "), "the guest refused the connection");
        Ok(stream)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        for extension in ["api", "log", "vsock"] {
            let _ = fs::remove_file(self.vsock.with_extension(extension));
        }
    }
}
