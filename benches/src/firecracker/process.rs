//! One Firecracker process and its API socket.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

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
                return Ok(Self {
                    child,
                    api: BufReader::new(api),
                    serial,
                    vsock: stem.with_extension("vsock"),
                });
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
