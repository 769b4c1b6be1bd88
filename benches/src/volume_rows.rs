//! The rows for a volume, each beside the same work on the guest's own disk.

use anyhow::{Context, Result};
use forkling_engine::{Mount, VolumeOptions};

use crate::linux::{blueprint, python};
use crate::network_rows::base_guest;
use crate::ours::Ours;
use crate::{Bench, Clock, Row};

/// Each call gives its own time in milliseconds, for one file or one MiB.
const WORK: &str = "import os, time
block = os.urandom(1 << 20)
def timed(work, count):
    start = time.perf_counter()
    work(count)
    return (time.perf_counter() - start) * 1000 / count
def files(count):
    for name in map(str, range(count)):
        with open(name, 'wb') as file:
            file.write(block[:4096])
    for name in map(str, range(count)):
        with open(name, 'rb') as file:
            assert file.read() == block[:4096]
        os.remove(name)
def write(count):
    with open('large', 'wb') as file:
        for _ in range(count):
            file.write(block)
        os.fsync(file)
def read(count):
    with open('large', 'rb') as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert all(file.read(len(block)) == block for _ in range(count))";

pub fn volume(bench: &Bench) -> Result<Vec<Row>> {
    let guest = blueprint(base_guest(), "file operations in Python", false);
    let ours = Ours::with(bench, &guest, |_| ())?;
    let mut volume = VolumeOptions::default();
    volume.name = "bench".into();
    let mut options = base_guest();
    options.settings.mounts.push(Mount::new(ours.engine().create_volume(volume)?.name, "/volume"));
    let id = ours.engine().create(options)?.id;
    let eval = |code: &str| python::eval(ours.engine().connect(id.as_str())?, code);
    eval(WORK)?;
    let mut rows = Vec::new();
    for (place, folder) in [("volume", "/volume"), ("disk", "/root")] {
        eval(&format!("os.chdir('{folder}')"))?;
        for (work, count, each) in [("files", 100, "file"), ("write", 32, "MiB"), ("read", 32, "MiB")] {
            let time = |_| Ok(eval(&format!("timed({work}, {count})"))?.context("no time")?.parse()?);
            let times = (0..=bench.samples(5)).map(time).collect::<Result<Vec<f64>>>()?;
            let name = if work == "files" { place.to_owned() } else { format!("{place}-{work}") };
            let mut row = bench.row(&name, &guest, &format!("{}/{each}", bench.clock.unit()), &times[1..]);
            if bench.clock == Clock::Wall {
                row.details.insert("per_second".into(), 1000.0 / row.p50);
            }
            rows.push(row);
        }
    }
    Ok(rows)
}
