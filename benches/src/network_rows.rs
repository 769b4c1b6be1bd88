//! The rows for a guest's way out, against a server of the benchmark's own on loopback.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use anyhow::{Context, Result};
use forkling_engine::{CreateOptions, Egress};

use crate::linux::{blueprint, python};
use crate::ours::Ours;
use crate::subject::Subject;
use crate::{Bench, Clock, Row};

const MIB: u64 = 32;

/// Each call gives its own time in milliseconds. The server first takes all that comes, then sends as much as
/// the first byte asks for, in MiB, and then how much it took.
const CLIENT: &str = "import socket, time
block = bytearray(1 << 20)
def exchange(port, up, down):
    start, got = time.perf_counter(), 0
    with socket.socket() as link:
        link.connect(('192.0.0.1', port))
        link.sendall(bytes([down]))
        for _ in range(up):
            link.sendall(block)
        link.shutdown(socket.SHUT_WR)
        while count := link.recv_into(block):
            got, last = got + count, block[count - 1]
    assert (got, last) == ((down << 20) + 1, up)
    return (time.perf_counter() - start) * 1000";

fn answer(mut link: TcpStream) -> io::Result<()> {
    let mut wanted = [0];
    let block = vec![0xff; 1 << 20];
    link.read_exact(&mut wanted)?;
    let taken = io::copy(&mut io::BufReader::with_capacity(block.len(), &link), &mut io::sink())?;
    (0..wanted[0]).try_for_each(|_| link.write_all(&block))?;
    link.write_all(&[u8::try_from(taken >> 20).map_err(io::Error::other)?])
}

/// The guest of the `network` and `volume` rows.
pub fn base_guest() -> CreateOptions {
    let mut options = CreateOptions::default();
    options.template = "base".into();
    options
}

pub fn network(bench: &Bench) -> Result<Vec<Row>> {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = server.local_addr()?.port();
    let egress = Egress::parse([server.local_addr()?.to_string()])?;
    thread::spawn(move || server.incoming().try_for_each(|link| answer(link?)));

    let guest = blueprint(base_guest(), "a client in Python", false);
    let ours = Ours::with(bench, &guest, |config| config.egress = egress)?;
    let vm = ours.create()?;
    let eval = |code: &str| python::eval(ours.engine().connect(&vm.id)?, code);
    eval(CLIENT)?;
    let times = |count: usize, up: u64, down: u64| -> Result<Vec<f64>> {
        let time = |_| Ok(eval(&format!("exchange({port}, {up}, {down})"))?.context("no time")?.parse()?);
        (0..=count).map(time).collect::<Result<Vec<_>>>().map(|mut all| all.split_off(1))
    };
    let unit = bench.clock.unit();
    let mut rows = vec![bench.row("network", &guest, unit, &times(bench.samples(100), 0, 0)?)];
    for (name, up, down) in [("network-download", 0, MIB), ("network-upload", MIB, 0)] {
        let per_mib = Vec::from_iter(times(bench.samples(10), up, down)?.iter().map(|ms| ms / MIB as f64));
        let mut row = bench.row(name, &guest, &format!("{unit}/MiB"), &per_mib);
        if bench.clock == Clock::Wall {
            row.details.insert("MiB_per_second".into(), 1000.0 / row.p50);
        }
        rows.push(row);
    }
    Ok(rows)
}
