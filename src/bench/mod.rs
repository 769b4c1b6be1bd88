//! `bench`: chooses the rows, runs each on a host that can, and prints them.

mod emulated;
mod report;
mod scratch;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use forkling_bench::{
    BASE_ROWS, Bench, Clock, Guest, LARGE_ROWS, Minio, PYTHON, REMOTE_ROWS, Row, SEARCH_ROW, base_guest,
    plot, rows,
};
use forkling_emulator::GATEWAY;
use forkling_engine::{CreateOptions, KvmAbility, format_size, try_kvm};
use forkling_server::HostKind;

use crate::arguments::BenchArguments;
use crate::machine::processors;
use crate::output::print;
use crate::session::Session;
use crate::{prerequisites, progress, sandboxes};

/// Where Firecracker's Linux guests have their files on a native host.
const SHARED_MEMORY: &str = "/dev/shm";
const FILLED: std::ops::RangeInclusive<u64> = 2 << 20..=448 << 20;

pub fn bench(session: &Session, arguments: BenchArguments) -> Result<u8> {
    let BenchArguments { json, only, filled, keep, scratch, store, sandbox, command, .. } = arguments;
    if let Some(folder) = arguments.inside {
        return emulated::run_inside(&folder).map(|()| 0);
    }
    ensure!(FILLED.contains(&filled), "--filled takes 2 MiB to 448 MiB, not {}", format_size(filled));
    let known = rows().map(|(name, _)| name).collect::<Vec<_>>();
    if let Some(unknown) = only.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("there is no row {unknown:?}; the rows are {}", known.join(", "));
    }
    let wanted = |&(name, guest): &(&str, Guest)| match only.is_empty() {
        true => (guest == Guest::Custom) != command.is_empty() && !LARGE_ROWS.contains(&name),
        false => only.iter().any(|chosen| chosen == name),
    };
    let mut chosen: Vec<_> = rows().filter(wanted).collect();
    let is_remote = |(name, _): &(&str, Guest)| REMOTE_ROWS.contains(name);
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let minio =
        std::env::split_paths(&folders).map(|folder| folder.join("minio")).find(|path| path.is_file());
    if store.is_none() && minio.is_none() && chosen.iter().any(is_remote) {
        let lack = "resume-remote and the fleet- rows need --store, or MinIO's `minio` on the PATH";
        ensure!(only.is_empty(), lack);
        eprintln!("forkling: {lack}, and are left out");
        chosen.retain(|row| !is_remote(row));
    }
    if !Path::new(PYTHON).exists() && chosen.iter().any(|(name, _)| *name == SEARCH_ROW) {
        ensure!(only.is_empty(), "{SEARCH_ROW} needs {PYTHON}");
        eprintln!("forkling: {SEARCH_ROW} needs {PYTHON}, and is left out");
        chosen.retain(|(name, _)| *name != SEARCH_ROW);
    }
    let needs = |kind| chosen.iter().any(|(_, guest)| *guest == kind);
    let lacks_command = needs(Guest::Custom) && command.is_empty();
    ensure!(!lacks_command, "the command- rows need a command: forkling bench -- CMD");
    let is_built_in = forkling_engine::is_built_in(&sandbox.template);
    ensure!(is_built_in, "the benchmark runs in a home of its own, which has only the built-in templates");
    let custom = sandboxes::options_of(session, sandbox, None)?.validated()?;
    let find =
        |path: PathBuf| fs::canonicalize(&path).with_context(|| format!("cannot find {}", path.display()));
    let firecracker = arguments.firecracker.map(find).transpose()?;
    for (kind, options) in [(Guest::Linux, &CreateOptions::default()), (Guest::Custom, &custom)] {
        if needs(kind) {
            prerequisites::ensure(&session.cache, options)?;
        }
    }
    if chosen.iter().any(|(name, _)| BASE_ROWS.contains(name)) {
        prerequisites::ensure(&session.cache, &base_guest())?;
    }
    if let Some(keep) = &keep {
        fs::create_dir_all(keep).with_context(|| format!("cannot create {}", keep.display()))?;
    }
    let keep = keep.map(find).transpose()?;

    let ram = Path::new(SHARED_MEMORY);
    let peer_ram = if scratch.is_none() && ram.is_dir() { scratch::folder_in(ram).ok() } else { None };
    // Beside the cache rather than in the temporary folder, which may be RAM, where nothing is ever cold.
    let parent = std::path::absolute(scratch.unwrap_or_else(|| session.cache.path().to_owned()))?;
    let folder = scratch::folder_in(&parent)?;
    let sockets = scratch::folder_in(&std::env::temp_dir())?;
    let temporary = [&folder, &sockets].into_iter().chain(&peer_ram);
    scratch::remove_when_stopped(temporary.map(|folder| folder.path().to_owned()).collect())?;

    let ability = try_kvm();
    let forced = HostKind::from_env()?;
    let kind = if ability == KvmAbility::Linux { "KVM" } else { "software KVM" };
    let native = Bench {
        cache: session.cache.path().to_owned(),
        scratch: folder.path().to_owned(),
        peer_scratch: folder.path().to_owned(),
        sockets: sockets.path().to_owned(),
        keep: keep.unwrap_or_else(|| folder.path().to_owned()),
        firecracker,
        host: format!("native {kind}, {}", processors()),
        clock: Clock::Wall,
        history: arguments.history,
        paused: arguments.paused.into(),
        daemons: arguments.daemons.into(),
        samples: arguments.samples.map(Into::into),
        filled_pages: filled / 4096,
        store: None,
        custom,
        command,
    };

    let mut results = Vec::new();
    let mut report = |rows: Vec<Row>| {
        if !json {
            rows.iter().try_for_each(|row| print(report::describe(row)))?;
        }
        results.extend(rows);
        Ok(())
    };
    // Linux rows share a host, so that each side's template boots once.
    let mut batches = chosen.chunk_by(|first, second| first.1 != Guest::Probe && second.1 != Guest::Probe);
    let measured = batches.try_for_each(|batch| {
        let is_linux = batch[0].1 != Guest::Probe;
        let runs_here =
            ability == KvmAbility::Linux || !is_linux && matches!(ability, KvmAbility::UserModeOnly(_));
        let is_emulated = forced.map_or(!runs_here, |kind| kind == HostKind::Emulated);
        let mut bench = native.clone();

        let needs_store = is_remote(&batch[0]);
        let server = minio.as_ref().filter(|_| needs_store && store.is_none());
        let server = server.map(|program| Minio::start(program, folder.path())).transpose()?;
        let store = server.as_ref().map(Minio::store).or(store.clone()).filter(|_| needs_store);
        let store = store.map(|store| if is_emulated { store.seen_through(GATEWAY) } else { store });
        bench.store = store.map(|store| (store.url(), store.variables));

        if is_emulated {
            session.host()?;
            let is_counted = is_linux && !arguments.wall_clock;
            bench.clock = if is_counted { Clock::Counted } else { Clock::Wall };
            let clock = if is_counted { "counted clock" } else { "wall clock" };
            let count = match forkling_emulator::processors(is_counted) {
                1 => "1 processor".to_owned(),
                count => format!("{count} processors"),
            };
            bench.host = format!("emulated host with {count} and the {clock}, on {}", processors());
            let names: Vec<_> = batch.iter().map(|(name, _)| *name).collect();
            eprintln!("forkling: measuring {}", names.join(", "));
            return emulated::run(session, bench, batch, &mut report);
        }
        if let Some(ram) = peer_ram.as_ref().filter(|_| is_linux) {
            bench.peer_scratch = ram.path().to_owned();
        }
        for (name, _) in batch {
            report(progress::during(&format!("measuring {name}"), || {
                forkling_bench::measure(&bench, name)
            })?)?;
        }
        Ok(())
    });
    // The rows that were finished took minutes each, so a later failure does not take them along.
    if measured.is_ok() || !results.is_empty() {
        print(if json { serde_json::to_string_pretty(&results)? } else { report::summarise(&results) })?;
    }
    measured?;
    if let Some(path) = arguments.plot {
        fs::write(&path, plot(&results)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(0)
}
