//! `ps`: the guest's processes.

use std::fmt::Write;
use std::io::{BufReader, Read};

use anyhow::{Result, ensure};
use forkling_protocol::client::{self, Event};
use forkling_protocol::{Process, Reply, Request};

use super::{Connect, defused, relay, unexpected};
use crate::output::printable;

/// Room for tens of thousands of processes, and a bound on what a guest can make us hold.
const MAX_LISTING: u64 = 64 << 20;

pub fn ps(connect: &Connect, json: bool) -> Result<u8> {
    let mut stream = connect()?;
    client::send(&mut stream, Request::Processes)?;
    let mut stream = BufReader::new(stream).take(MAX_LISTING);
    let mut processes = Vec::new();
    loop {
        let reply = client::receive(&mut stream, |_| {});
        ensure!(stream.limit() > 0, "the guest's list of processes is over {} MiB", MAX_LISTING >> 20);
        match reply.map_err(defused)? {
            Reply::Process(process) => processes.push(process),
            Reply::Done => break,
            _ => return Err(unexpected()),
        }
    }
    let text = if json { ascii_json(&processes)? } else { table(&processes)? };
    relay::print(Event::Stdout(text.as_bytes()))?;
    Ok(0)
}

/// JSON leaves the controls above ASCII as they are, and terminals obey some of them.
fn ascii_json(processes: &[Process]) -> Result<String> {
    let mut text = String::new();
    for unit in serde_json::to_string_pretty(processes)?.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => text.push(byte.into()),
            _ => write!(text, "\\u{unit:04x}")?,
        }
    }
    Ok(text + "\n")
}

fn table(processes: &[Process]) -> Result<String> {
    let mut text =
        format!("{:>7} {:>7} {:<10} STATE {:>10} {:>9} COMMAND\n", "PID", "PARENT", "USER", "MEMORY", "CPU");
    for Process { pid, parent, user, state, resident_bytes, cpu_ms, command, .. } in processes {
        let [user, state, command] = [user, state, command].map(|text| printable(text));
        let mib = *resident_bytes as f64 / f64::from(1 << 20);
        let seconds = *cpu_ms as f64 / 1000.0;
        let usage = format!("{mib:>6.1} MiB {seconds:>7.2} s");
        writeln!(text, "{pid:>7} {parent:>7} {user:<10} {state:<5} {usage} {command}")?;
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_text_cannot_steer_the_terminal() {
        let text = || "\x1b[2J\u{9b}\x7f🦀".to_owned();
        let processes = [Process {
            started_ms: 0,
            pid: 1,
            parent: 0,
            user: text(),
            state: text(),
            resident_bytes: 0,
            cpu_ms: 0,
            command: text(),
        }];
        let json = ascii_json(&processes).unwrap();
        assert_eq!(serde_json::from_str::<Vec<Process>>(&json).unwrap(), processes);
        for shown in [json, table(&processes).unwrap()] {
            assert!(!shown.replace('\n', "").contains(char::is_control), "{shown}");
        }
    }
}
