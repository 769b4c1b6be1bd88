//! `demo`: the main job from end to end, in a scratch home. Each claim it prints has been checked.

mod input;

use std::collections::HashSet;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkling_engine::{CheckpointOptions, CreateOptions, WorkerInfo, format_size};
use forkling_image::Image;
use forkling_protocol::{Command, client};
use forkling_server::Client;
use input::Input;
use serde::Deserialize;

use crate::guest::printed_by;
use crate::listing::PAGE_SIZE;
use crate::output::{or_dash, print, printable, table};
use crate::scratch::ScratchHome;
use crate::session::Session;
use crate::{daemon, guest, prerequisites, progress};

const CHILDREN: usize = 8;
const ROLLBACKS: usize = 5;
/// The time that a model might take to decide on its next step. The daemon makes a standby meanwhile.
const THINKING: Duration = Duration::from_secs(1);
const GUEST_PATH: &str = "/root/table.csv";
const ORIGINAL_NOTE: &str = "written by the parent";
/// Each cell becomes a Python string, so a table of short cells needs many times its file's size.
const MEMORY_PER_BYTE: u64 = 40;

/// What `report` in `table.py` prints.
#[derive(Debug, Deserialize)]
struct State {
    rows: u64,
    columns: Vec<String>,
    digest: String,
    note: String,
    pid: u32,
    count: u64,
    host: String,
}

pub fn demo(file: Option<&Path>) -> Result<u8> {
    let home = ScratchHome::new("forkling-demo-")?;
    let mut session = Session::scratch(home.path())?;
    let input = Input::new(file, home.path())?;
    let mut options = CreateOptions::default();
    if !session.cache.has_disk(&options.template) {
        options.template = Image::Demo.name().to_owned();
    }
    let needed = (input.len * MEMORY_PER_BYTE + (256 << 20)).next_power_of_two();
    options.shape.memory_bytes = options.shape.memory_bytes.max(needed);
    let mut options =
        options.validated().with_context(|| format!("{} is too large for the demo", input.label))?;
    // Building Forkling's kernel would take longer than all the rest.
    session.takes_stock_kernel = !prerequisites::has_kernel(&session.cache)?;
    if session.takes_stock_kernel {
        options.kernel = Some(prerequisites::ensure_with_stock_kernel(&session.cache, &options.template)?);
    } else {
        prerequisites::ensure(&session.cache, &options)?;
    }

    let client = session.client()?;
    let host = client.status().host.as_str();
    let shape = options.shape;
    let kernel = if session.takes_stock_kernel { "Debian's Linux" } else { "Linux" };
    print(format!("Host: {host}. Guest: {kernel}, {}, {shape}.\n", options.template))?;
    prerequisites::boot(&client, &options)?;
    let (parent, time) = timed(|| Ok(client.create(&options)?.id.to_string()))?;
    print(format!("1. Created sandbox {parent} in {time}."))?;
    let before = load(&client, &parent, &input)?;
    pause_and_resume(&client, &parent, &before)?;
    roll_back(&client, &parent, &before)?;
    let (client, resumed) = restart_and_resume(&session, &parent, &before)?;
    fork(&client, &parent, &resumed)?;
    Ok(0)
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, String)> {
    let start = Instant::now();
    Ok((work()?, format!("{:.1} ms", start.elapsed().as_secs_f64() * 1000.0)))
}

fn state(client: &Client, sandbox: &str, counter_past: u64) -> Result<State> {
    Ok(serde_json::from_str(&printed_by(client, sandbox, &format!("report(df, {counter_past})"))?)?)
}

fn worker(client: &Client, sandbox: &str) -> Result<WorkerInfo> {
    client.inspect(sandbox)?.worker.with_context(|| format!("sandbox {sandbox} has stopped"))
}

fn load(client: &Client, sandbox: &str, input: &Input) -> Result<State> {
    let spinner = progress::spinner(format!("loading {} into pandas", input.label));
    guest::copy_in(&|| Ok(client.connect(sandbox)?), &input.path, GUEST_PATH)?;
    printed_by(client, sandbox, include_str!("table.py"))?;
    // With the file gone, the dataframe can only have come back from memory.
    let code =
        format!("df = read_table('{GUEST_PATH}'); os.remove('{GUEST_PATH}'); write_note('{ORIGINAL_NOTE}')");
    printed_by(client, sandbox, &code).with_context(|| format!("cannot load {}", input.label))?;

    let argv = ["python3", "-S", "-c", include_str!("counter.py")].map(str::to_owned).to_vec();
    client::spawn(client.connect(sandbox)?, Command { argv, ..Command::default() })?;
    let state = state(client, sandbox, 2)?;
    drop(spinner);

    let State { rows, columns, pid, count, .. } = &state;
    let more = if columns.len() > 6 { ", ..." } else { "" };
    let names = printable(&columns[..columns.len().min(6)].join(", "));
    let size = format!("{rows} rows, {} columns", columns.len());
    print(format!("2. Loaded {} into pandas: {size} ({names}{more}).", input.label))?;
    print(format!("   A background counter runs as pid {pid} and has reached {count}."))?;
    Ok(state)
}

/// Asks Python for the table's length, and checks it.
fn answer(client: &Client, sandbox: &str, before: &State) -> Result<()> {
    let rows = printed_by(client, sandbox, "print(len(df))")?;
    ensure!(rows.trim() == before.rows.to_string(), "the dataframe has {} rows", printable(rows.trim()));
    Ok(())
}

fn pause_and_resume(client: &Client, sandbox: &str, before: &State) -> Result<()> {
    let (_, pause_time) = timed(|| Ok(client.pause(sandbox)?))?;
    let how = if client.caches()?.kept_workers > 0 { "in its kept worker" } else { "in a new worker" };
    let ((), time) = timed(|| answer(client, client.resume(sandbox)?.id.as_str(), before))?;
    print(format!("3. Paused it to disk in {pause_time}. Resumed {how}, it gave Python's answer in {time}."))
}

fn roll_back(client: &Client, sandbox: &str, before: &State) -> Result<()> {
    let (checkpoint, time) = timed(|| Ok(client.checkpoint(sandbox, &CheckpointOptions::default())?.id))?;
    let mut times = Vec::new();
    for _ in 0..ROLLBACKS {
        printed_by(client, sandbox, "del df")?;
        thread::sleep(THINKING);
        let (_, time) = timed(|| answer(client, client.rollback(sandbox, &checkpoint)?.id.as_str(), before))?;
        times.push(time);
    }
    let steps = format!("deleted the dataframe and rolled back, {ROLLBACKS} times");
    print(format!("4. Took a checkpoint in {time}, then {steps}."))?;
    let times = times.join(", ");
    print(format!("   To Python's answer, as the daemon learnt which pages to have ready: {times}."))
}

fn restart_and_resume(session: &Session, sandbox: &str, before: &State) -> Result<(Client, State)> {
    let old = session.client()?.status().pid;
    daemon::stop(session)?;
    let client = session.client()?;
    let new = client.status().pid;
    print(format!("5. Stopped the daemon (pid {old}), which paused it, and started a new one (pid {new})."))?;

    let (_, resume_time) = timed(|| Ok(client.resume(sandbox)?))?;
    let ((), answer_time) = timed(|| answer(&client, sandbox, before))?;
    let WorkerInfo { lazy, fetched_pages: fetched, stored_pages: stored, .. } = worker(&client, sandbox)?;
    let after = state(&client, sandbox, before.count + 2)?;
    ensure!(after.digest == before.digest, "the dataframe changed: {after:?}");
    let State { pid, count, .. } = after;
    ensure!(pid == before.pid && count > before.count + 2, "the counter did not go on: {after:?}");

    let how = if lazy { "lazily" } else { "eagerly (`forkling doctor` says how to allow lazy paging)" };
    let share = 100.0 * fetched as f64 / stored as f64;
    print(format!("6. Resumed from disk {how} in {resume_time}, and Python answered {answer_time} later."))?;
    print(format!("   By then it had fetched {fetched} of {stored} stored pages ({share:.1}%)."))?;
    print(format!(
        "   The same pid {pid} has counted on to {count}, and the dataframe is there, unchanged."
    ))?;
    Ok((client, after))
}

fn fork(client: &Client, parent: &str, before: &State) -> Result<()> {
    let (children, time) = timed(|| Ok(client.fork(parent, CHILDREN)?))?;
    let plan = "Each adds a column of its own and rewrites a file.";
    print(format!("7. Forked {CHILDREN} children in {time}. {plan}"))?;
    let spinner = progress::spinner("changing and checking every sandbox");
    for (number, child) in (1..).zip(&children) {
        let code =
            format!("df['child_{number}'] = df.index * {number}; write_note('written by child {number}')");
        printed_by(client, child.id.as_str(), &code)?;
    }

    // Only now is anyone asked, so that each has had the chance to see all the others' changes.
    let mut rows = vec![["   sandbox", "new columns", "file", "private memory"].map(str::to_owned)];
    let mut digests = HashSet::new();
    let ids = [parent].into_iter().chain(children.iter().map(|child| child.id.as_str()));
    for (number, id) in ids.enumerate() {
        let state = state(client, id, before.count)?;
        let (added, note) = match number {
            0 => (None, ORIGINAL_NOTE.to_owned()),
            _ => (Some(format!("child_{number}")), format!("written by child {number}")),
        };
        let its_own = state.columns.iter().eq(before.columns.iter().chain(&added))
            && (state.note.as_str(), state.host.as_str(), state.pid) == (&note, id, before.pid)
            && (state.digest == before.digest) == (number == 0)
            && digests.insert(state.digest.clone());
        ensure!(its_own, "sandbox {id} does not have exactly its own changes: {state:?}");
        let private = format_size(worker(client, id)?.private_pages * PAGE_SIZE);
        rows.push([format!("   {id}"), or_dash(added), note, private]);
    }
    drop(spinner);
    print(format!("\n{}\n\nNo sandbox saw another's changes.", table(&rows)))
}
