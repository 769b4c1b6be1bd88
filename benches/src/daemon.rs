//! This same program as a daemon, in a process of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkling_engine::Home;
use forkling_server::Client;

use crate::row::Figures;

const START_TIME: Duration = Duration::from_secs(60);

/// Dropping it kills the process, and passes on the warnings in its log.
struct Process {
    child: Child,
    log: PathBuf,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        for line in log.lines().filter(|line| !line.contains(" INFO ")) {
            eprintln!("forkling: the daemon said: {line}");
        }
    }
}

/// A `forkling serve` that is ready.
pub struct Daemon {
    pub client: Client,
    process: Process,
}

impl Daemon {
    /// Runs this same program as the daemon of `home`. Its settings are the defaults, but for those given.
    pub fn start(home: &Path, cache: &Path, flags: &[&str], variables: &[(String, String)]) -> Result<Self> {
        let log = home.with_extension("log");
        let child = Command::new(std::env::current_exe()?)
            .args(["serve", "--tied"])
            .args(flags)
            .env_clear()
            .envs([("FORKLING_HOME", home), ("FORKLING_CACHE", cache)])
            .envs(variables.iter().cloned())
            .env("FORKLING_HOST", "native")
            .stdin(Stdio::null())
            .stderr(File::create(&log)?)
            // A Ctrl-C would have it pause every guest first.
            .process_group(0)
            .spawn()
            .context("cannot start a daemon")?;
        let mut process = Process { child, log };
        let home = Home::new(home)?;
        let deadline = Instant::now() + START_TIME;
        loop {
            if let Some(client) = Client::of(&home)? {
                return Ok(Self { client, process });
            }
            ensure!(process.child.try_wait()?.is_none(), "the daemon ended at its start");
            ensure!(Instant::now() < deadline, "the daemon did not get ready");
            sleep(Duration::from_millis(10));
        }
    }

    /// Stops it as `forkling stop` does.
    pub fn stop(mut self) -> Result<()> {
        self.client.shut_down()?;
        let status = self.process.child.wait()?;
        ensure!(status.success(), "the daemon ended with {status}");
        Ok(())
    }

    /// The milliseconds that it has spent in each phase, from its metrics.
    pub fn phase_totals(&self) -> Result<Figures> {
        Ok(self.request("GET /metrics", "")?.lines().filter_map(phase_total).collect())
    }

    /// The body of a successful answer. `target` is the method and the path.
    pub fn request(&self, target: &str, body: &str) -> Result<String> {
        let address = self.client.status().url.trim_start_matches("http://");
        let (key, length) = (self.client.key(), body.len());
        let mut stream = TcpStream::connect(address)?;
        let head = format!("host: {address}\r\nx-api-key: {key}\r\ncontent-length: {length}");
        stream.write_all(format!("{target} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        ensure!(answer.starts_with("HTTP/1.0 20"), "the daemon refused {target}: {answer}");
        Ok(answer.split_once("\r\n\r\n").unwrap_or_default().1.to_owned())
    }
}

fn phase_total(line: &str) -> Option<(String, f64)> {
    let (name, seconds) = line.strip_prefix("forkling_phase_seconds_sum{phase=\"")?.split_once("\"} ")?;
    Some((name.to_owned(), seconds.parse::<f64>().ok()? * 1000.0))
}

#[cfg(test)]
mod tests {
    use super::phase_total;

    #[test]
    fn a_phase_is_read_from_its_histogram_sum() {
        let sum = "forkling_phase_seconds_sum{phase=\"take worker\"} 0.25";
        assert_eq!(phase_total(sum), Some(("take worker".into(), 250.0)));
        assert_eq!(phase_total("forkling_phase_seconds_count{phase=\"seal\"} 3"), None);
    }
}
