//! `doctor`: tries what Forkling needs, and prints each fix. With `--full` it also proves the host with a real guest.

mod checks;
mod findings;
mod proof;
mod report;

use std::fs;

use anyhow::{Context, Result};
use forkling_emulator::SLOWDOWN;
use forkling_server::{Host, HostKind};

use self::findings::{Findings, Verdict};
use crate::arguments::DoctorArguments;
use crate::output::{FAILURE, print};
use crate::session::Session;

/// Exits with 125 if sandboxes could not run as things are.
pub fn doctor(session: &Session, DoctorArguments { full, report }: DoctorArguments) -> Result<u8> {
    let cannot_write = || format!("cannot write {}; name another file with --report", report.display());
    if full {
        // Better now than after a minute.
        fs::File::options().append(true).create(true).open(&report).with_context(cannot_write)?;
    }
    let host = Host::choose()?;
    let mut findings = Findings::default();
    checks::check(session, host.kind, &mut findings)?;
    let console = if full && !findings.has_failure() { proof::prove(&mut findings)? } else { None };
    let cost = if host.kind == HostKind::Native { String::new() } else { format!("; guests run {SLOWDOWN}") };
    findings.add(Verdict::Fact, "host", format!("{}: {}{cost}", host.kind.as_str(), host.reason));
    let written = full.then(|| fs::write(&report, report::compose(session, &findings, console.as_deref())));

    findings.add(Verdict::Fact, "home", session.home.path().display());
    findings.add(Verdict::Fact, "cache", session.cache.path().display());
    if let Some(Ok(())) = written {
        findings.add(Verdict::Fact, "report", report.display());
    }
    print(&findings)?;
    written.transpose().with_context(cannot_write)?;
    Ok(if findings.has_failure() { FAILURE } else { 0 })
}
