//! `bench`: chooses the rows, runs each on a host that can, and prints them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use forkling_bench::{Bench, Guest, Minio, REMOTE_ROW, Row, plot, rows};
use forkling_emulator::{Access, EmulatedHost, GATEWAY, Job, Share};
use forkling_engine::{CreateOptions, KvmAbility, format_size, try_kvm};
use forkling_server::{Host, HostKind};

use crate::arguments::BenchArguments;
use crate::listing::table;
use crate::session::Session;
use crate::{print, progress, sandboxes, setup};

/// The file in the scratch folder by which a job goes into the emulated host and its rows come back.
const JOB: &str = "job.json";

pub fn bench(session: &Session, arguments: BenchArguments) -> Result<u8> {
    let BenchArguments {
        json,
        only,
        firecracker,
        samples,
        filled,
        plot: plot_file,
        scratch,
        store,
        sandbox,
        command,
        inside,
    } = arguments;
    if let Some(folder) = inside {
        return run_inside(&folder).map(|()| 0);
    }
    ensure!(
        (2 << 20..=448 << 20).contains(&filled),
        "--filled takes 2 MiB to 448 MiB, not {}",
        format_size(filled)
    );
    let known = rows().map(|(name, _)| name).collect::<Vec<_>>();
    if let Some(unknown) = only.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("there is no row {unknown:?}; the rows are {}", known.join(", "));
    }
    let wanted = |&(name, guest): &(&str, Guest)| match only.is_empty() {
        true => (guest == Guest::Custom) != command.is_empty(),
        false => only.iter().any(|chosen| chosen == name),
    };
    let mut chosen: Vec<_> = rows().filter(wanted).collect();
    let is_remote = |(name, _): &(&str, Guest)| *name == REMOTE_ROW;
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let minio =
        std::env::split_paths(&folders).map(|folder| folder.join("minio")).find(|path| path.is_file());
    if store.is_none() && minio.is_none() && chosen.iter().any(is_remote) {
        let lack = format!("{REMOTE_ROW} needs --store, or MinIO's `minio` on the PATH");
        ensure!(only.is_empty(), lack);
        eprintln!("forkling: {lack}, and is left out");
        chosen.retain(|row| !is_remote(row));
    }
    let needs = |kind| chosen.iter().any(|(_, guest)| *guest == kind);
    ensure!(
        !needs(Guest::Custom) || !command.is_empty(),
        "the command- rows need a command: forkling bench -- CMD"
    );
    ensure!(
        forkling_engine::is_built_in(&sandbox.template),
        "the benchmark runs in a home of its own, which has only the built-in templates"
    );
    let custom = sandboxes::options_of(session, sandbox, None)?.validated()?;
    let find =
        |path: PathBuf| fs::canonicalize(&path).with_context(|| format!("cannot find {}", path.display()));
    let firecracker = firecracker.map(find).transpose()?;
    for (kind, options) in [(Guest::Linux, &CreateOptions::default()), (Guest::Custom, &custom)] {
        needs(kind).then(|| setup::ensure(&session.cache, options)).transpose()?;
    }
    if firecracker.is_none() {
        eprintln!("forkling: without --firecracker PATH, the peer is Forkling with eager restore");
    }

    // Beside the cache rather than in the temporary folder, which may be RAM, where nothing is ever cold.
    let parent = std::path::absolute(scratch.unwrap_or_else(|| session.cache.path().to_owned()))?;
    let folder = fs::create_dir_all(&parent).and_then(|()| {
        tempfile::Builder::new()
            .prefix("bench-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&parent)
    });
    let folder = folder.with_context(|| format!("cannot make a scratch folder in {}", parent.display()))?;
    let (ability, forced) = (try_kvm(), HostKind::from_env()?);
    let kind = if ability == KvmAbility::Linux { "KVM" } else { "software KVM" };
    let (scratch, cache) = (folder.path().to_owned(), session.cache.path().to_owned());
    let host = format!("native {kind}, {}", processors());
    let mut bench = Bench {
        cache,
        peer_scratch: scratch.clone(),
        scratch,
        firecracker,
        host,
        samples: samples.map(Into::into),
        filled_pages: filled / 4096,
        store: None,
        custom,
        command,
    };

    let mut results = Vec::new();
    for (name, guest) in chosen {
        let runs_here = ability == KvmAbility::Linux
            || guest == Guest::Probe && matches!(ability, KvmAbility::UserModeOnly(_));
        let emulated = forced.map_or(!runs_here, |kind| kind == HostKind::Emulated);
        emulated.then(|| session.host()).transpose()?;
        let spinner = progress::spinner(format!("measuring {name}"));
        let server = minio.as_ref().filter(|_| name == REMOTE_ROW && store.is_none());
        let server = server.map(|program| Minio::start(program, folder.path())).transpose()?;
        let store = server.as_ref().map(Minio::store).or(store.clone()).filter(|_| name == REMOTE_ROW);
        let store = store.map(|store| if emulated { store.seen_through(GATEWAY) } else { store });
        bench.store = store.map(|store| (store.url(), store.variables));
        let rows = if emulated { run_emulated(session, &bench, name) } else { bench.run(name) };
        let rows = rows.with_context(|| format!("the row {name} failed"))?;
        drop(spinner);
        if !json {
            rows.iter().try_for_each(|row| print(describe(row)))?;
        }
        results.extend(rows);
    }
    print(if json { serde_json::to_string_pretty(&results)? } else { summarise(&results) })?;
    if let Some(path) = plot_file {
        fs::write(&path, plot(&results)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(0)
}

fn processors() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'))
        .map_or("", |(_, name)| name);
    format!("{} × {}", std::thread::available_parallelism().map_or(1, usize::from), model.trim())
}

fn run_emulated(session: &Session, bench: &Bench, name: &str) -> Result<Vec<Row>> {
    let mut bench = bench.clone();
    bench.host = format!("emulated host with 1 processor, on {}", processors());
    // Merging the peer's sparse diffs needs holes, which 9p does not show. So its files are in RAM there.
    bench.peer_scratch = "/tmp".into();
    for file in [&mut bench.firecracker, &mut bench.custom.kernel].into_iter().flatten() {
        let copy = bench.scratch.join(file.file_name().unwrap_or_default());
        fs::copy(&*file, &copy).with_context(|| format!("cannot copy {}", file.display()))?;
        *file = copy;
    }
    let exchange = bench.scratch.join(JOB);
    fs::write(&exchange, serde_json::to_vec(&(&bench, name))?)?;
    let shares = [(bench.cache.clone(), Access::Read), (bench.scratch.clone(), Access::WriteBack)];
    let job = Job {
        arguments: vec!["bench".into(), "--inside".into(), bench.scratch.to_string_lossy().into_owned()],
        environment: vec![("HOME".into(), "/".into())],
        shares: shares.map(|(path, access)| Share { path, access }).to_vec(),
        xsave: bench.firecracker.is_some(),
        egress: bench.store.is_some(),
        ..Job::default()
    };
    let kernel = session.cache.kernel().context("the kernel has not been built; run `forkling setup`")?;
    let mut host = EmulatedHost::start(&kernel, Host::emulated_memory()?, &job, None)?;
    std::iter::from_fn(|| host.next_line()).for_each(|line| eprintln!("{line}"));
    ensure!(host.wait()? == 0, "it failed inside the emulated host");
    Ok(serde_json::from_slice(&fs::read(exchange)?)?)
}

fn run_inside(folder: &Path) -> Result<()> {
    let exchange = folder.join(JOB);
    let (bench, name): (Bench, String) = serde_json::from_slice(&fs::read(&exchange)?)?;
    fs::write(&exchange, serde_json::to_vec(&bench.run(&name)?)?)?;
    Ok(fs::File::open(exchange)?.sync_all()?)
}

fn describe(row: &Row) -> String {
    let mut text = format!("{}: {}, on {}\n", row.name, row.guest, row.host);
    let peer = row.peer.as_ref().map(|peer| (format!("{} (ms)", peer.peer), &peer.peer_phases));
    let own = [("phases (ms)".to_owned(), &row.phases), ("also".to_owned(), &row.details)];
    for (label, figures) in own.into_iter().chain(peer).filter(|(_, figures)| !figures.is_empty()) {
        let figures: Vec<_> = figures.iter().map(|(name, value)| format!("{name} {value:.2}")).collect();
        text += &format!("  {label}: {}\n", figures.join(", "));
    }
    text
}

fn summarise(rows: &[Row]) -> String {
    let mut lines = vec![["ROW", "P50", "P99", "PEER P50", "RATIO", "SAMPLES"].map(str::to_owned)];
    for row in rows {
        let figure = |value: f64| format!("{value:.2} {}", row.unit.replace("ratio", "×"));
        let (peer, ratio) =
            row.peer.as_ref().map(|peer| (figure(peer.peer_p50), format!("{:.2} ×", peer.ratio))).unzip();
        let [peer, ratio] = [peer, ratio].map(|cell| cell.unwrap_or_else(|| "-".into()));
        lines.push([
            row.name.clone(),
            figure(row.p50),
            figure(row.p99),
            peer,
            ratio,
            row.samples.to_string(),
        ]);
    }
    table(&lines)
}
