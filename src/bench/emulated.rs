//! Runs rows inside the emulated host. The job goes in, and each row comes out, as a file in the scratch folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forkling_bench::{Bench, Clock, Guest, Row, SEARCH_ROW};
use forkling_emulator::{Access, EmulatedHost, Job, Share};
use forkling_image::initramfs::modules_of;
use forkling_server::Host;
use rustix::mount::{MountFlags, mount_remount};

use super::scratch;
use crate::session::Session;

const JOB: &str = "job.json";
/// Printed inside, before the name of a row whose file is complete.
const FINISHED: &str = "forkling-bench-finished ";
/// A folder in RAM inside.
const RAM: &str = "/tmp";

fn results_file(exchange: &Path, name: &str) -> PathBuf {
    exchange.join(format!("{name}.json"))
}

/// Measures all of `rows` in one emulated host, and hands each to `report` when it is finished.
pub fn run(
    session: &Session,
    mut bench: Bench,
    rows: &[(&'static str, Guest)],
    report: &mut dyn FnMut(Vec<Row>) -> Result<()>,
) -> Result<()> {
    let exchange = bench.scratch.clone();
    let is_linux = rows.iter().any(|(_, guest)| *guest != Guest::Probe);
    for file in [&mut bench.firecracker, &mut bench.custom.kernel].into_iter().flatten() {
        let copy = exchange.join(file.file_name().unwrap_or_default());
        fs::copy(&*file, &copy).with_context(|| format!("cannot copy {}", file.display()))?;
        for module in fs::read_dir(modules_of(file)).into_iter().flatten() {
            let module = module?;
            fs::create_dir_all(modules_of(&copy))?;
            fs::copy(module.path(), modules_of(&copy).join(module.file_name()))?;
        }
        *file = copy;
    }
    let names: Vec<_> = rows.iter().map(|(name, _)| name).collect();
    fs::write(exchange.join(JOB), serde_json::to_vec(&(&bench, names, is_linux))?)?;

    let mut shares = vec![
        Share { path: bench.cache.clone(), access: Access::Frozen },
        Share { path: exchange.clone(), access: Access::WriteBack },
    ];
    if bench.keep != exchange {
        shares.push(Share { path: bench.keep.clone(), access: Access::WriteBack });
    }
    if rows.iter().any(|(name, _)| *name == SEARCH_ROW) {
        // Python, its library, and the libraries that it loads.
        shares.push(Share { path: "/usr".into(), access: Access::Frozen });
    }
    let job = Job {
        arguments: vec!["bench".into(), "--inside".into(), exchange.to_string_lossy().into_owned()],
        environment: vec![("HOME".into(), "/".into())],
        shares,
        // Firecracker needs it, and Linux guests get the same processor with or without a peer.
        xsave: is_linux || bench.firecracker.is_some(),
        egress: bench.store.is_some(),
        counted_clock: bench.clock == Clock::Counted,
        debugfs: is_linux,
        ..Job::default()
    };
    let kernel = session.cache.kernel().context("the kernel has not been built; run `forkling setup`")?;
    let mut host = EmulatedHost::start(&kernel, Host::emulated_memory()?, &job, None)?;
    while let Some(line) = host.next_line() {
        match line.strip_prefix(FINISHED) {
            Some(name) => report(serde_json::from_slice(&fs::read(results_file(&exchange, name))?)?)?,
            None => eprintln!("{line}"),
        }
    }
    ensure!(host.wait()? == 0, "the benchmark failed inside the emulated host");
    Ok(())
}

/// The other half of [`run`].
pub fn run_inside(exchange: &Path) -> Result<()> {
    let (mut bench, names, is_linux): (Bench, Vec<String>, bool) =
        serde_json::from_slice(&fs::read(exchange.join(JOB))?)?;
    // The usual half is too little for two copies of the peer's disk.
    mount_remount(RAM, MountFlags::empty(), "size=90%").with_context(|| format!("cannot enlarge {RAM}"))?;
    // A wait for a share would count as time, and merging the peer's diffs needs holes, which shares do not show.
    let ram = scratch::folder_in(RAM.as_ref())?.keep();
    bench.peer_scratch = ram.clone();
    bench.sockets = ram.clone();
    if is_linux {
        bench.scratch = ram.clone();
    }
    if let Some(program) = &mut bench.firecracker {
        let copy = ram.join("firecracker");
        fs::write(&copy, fs::read(&*program)?)?;
        fs::set_permissions(&copy, program.metadata()?.permissions())?;
        *program = copy;
    }
    for name in names {
        let rows = forkling_bench::measure(&bench, &name)?;
        let file = results_file(exchange, &name);
        fs::write(&file, serde_json::to_vec(&rows)?)?;
        File::open(file)?.sync_all()?;
        println!("{FINISHED}{name}");
    }
    Ok(())
}
