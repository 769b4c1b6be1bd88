//! The list of the guest's processes, from /proc.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use forkling_protocol::frame::encode_message;
use forkling_protocol::{Process, Reply};

use crate::answer::{Context, Result};
use crate::pool;
use crate::users::Names;

const PF_KTHREAD: u64 = 0x0020_0000;
const MAX_COMMAND: u64 = 4096;

/// Both are fixed on x86-64.
const PAGE_SIZE: u64 = 4096;
const MS_PER_TICK: u64 = 10;

/// Reading a command line takes a lock that a starved or stuck process can hold for long. Those not
/// read in this time are listed by name.
const READ_TIME: Duration = Duration::from_secs(2);

pub fn list(connection: &File) -> Result<()> {
    let names = Names::of_users();
    let entries = fs::read_dir("/proc").context("cannot list /proc")?.flatten();
    let processes: Vec<_> =
        entries.filter_map(|entry| describe(entry.file_name().to_str()?.parse().ok()?, &names)).collect();

    let pids: Vec<_> = processes.iter().map(|process| process.pid).collect();
    let (sender, commands) = mpsc::sync_channel(64);
    pool::run(move || drop(pids.into_iter().try_for_each(|pid| sender.send(read(pid, "cmdline")))))?;
    let mut time_left = READ_TIME;
    let mut out = BufWriter::new(connection);
    for mut process in processes {
        let asked = Instant::now();
        let command =
            if time_left.is_zero() { None } else { commands.recv_timeout(time_left).ok().flatten() };
        time_left = time_left.saturating_sub(asked.elapsed());
        if let Some(command) = command.filter(|command| !command.is_empty()) {
            process.command = command.trim_end_matches('\0').replace('\0', " ");
        }
        out.write_all(&encode_message(&Reply::Process(process))?)?;
    }
    Ok(out.flush()?)
}

fn read(pid: u32, name: &str) -> Option<String> {
    let mut bytes = Vec::with_capacity(2048);
    File::open(format!("/proc/{pid}/{name}")).ok()?.take(MAX_COMMAND).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives nothing for a kernel thread or a process that has just gone.
fn describe(pid: u32, names: &Names) -> Option<Process> {
    let mut process = parse_stat(pid, &read(pid, "stat")?)?;
    let uid: u32 = read(pid, "status")?.split_once("\nUid:")?.1.split_whitespace().nth(1)?.parse().ok()?;
    process.user = names.get(uid);
    Some(process)
}

fn parse_stat(pid: u32, stat: &str) -> Option<Process> {
    // A process chooses its own name, brackets and spaces included.
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_whitespace().collect();
    // Numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    (field(9)? & PF_KTHREAD == 0).then_some(Process {
        pid,
        parent: field(4)?.try_into().ok()?,
        user: String::new(),
        state: (*fields.first()?).to_owned(),
        resident_bytes: field(24)? * PAGE_SIZE,
        cpu_ms: (field(14)? + field(15)?) * MS_PER_TICK,
        started_ms: field(22)? * MS_PER_TICK,
        command: format!("[{name}]"),
    })
}

#[cfg(test)]
mod tests {
    use super::parse_stat;

    #[test]
    fn odd_names_parse_and_kernel_threads_are_left_out() {
        let stat = |flags| format!("9 (a) R (b) S 1 9 9 0 -1 {flags} 0 0 0 0 3 4 0 0 20 0 1 0 50 8192 2 0");
        let process = parse_stat(9, &stat(0x40_0000)).unwrap();
        assert_eq!((&*process.command, &*process.state, process.parent), ("[a) R (b]", "S", 1));
        assert_eq!((process.cpu_ms, process.resident_bytes), (70, 8192));
        assert_eq!(parse_stat(9, &stat(0x20_8040)), None);
    }
}
