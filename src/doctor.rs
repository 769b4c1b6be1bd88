//! `doctor`: tries what Forkling needs, and prints each fix.

use std::fs;

use anyhow::Result;
use forkling_emulator::{QEMU, SLOWDOWN};
use forkling_engine::{Confinement, KvmAbility, check_lazy_paging, try_kvm};
use forkling_guest_kernel::MissingTool;
use forkling_guest_kernel::cache::{command, require};
use forkling_image::Image;
use forkling_server::{Client, Host, HostKind, Status};

use crate::output::{FAILURE, print, table};
use crate::session::Session;
use crate::{daemon, prerequisites};

const UDEV_FIX: &str = "echo 'KERNEL==\"userfaultfd\", GROUP=\"kvm\", MODE=\"0660\"' | \
    sudo tee /etc/udev/rules.d/99-forkling.rules && sudo udevadm trigger --name-match=userfaultfd";

#[derive(Default)]
struct Report {
    rows: Vec<[String; 3]>,
    broken: bool,
}

impl Report {
    fn row(&mut self, verdict: &str, subject: &str, text: impl ToString) {
        self.broken |= verdict == "FAIL";
        self.rows.push([verdict.to_owned(), subject.to_owned(), text.to_string()]);
    }

    /// A row, and below it what to do.
    fn fixable(&mut self, verdict: &str, subject: &str, text: impl ToString, fix: &str) {
        self.row(verdict, subject, text);
        self.row("", "", format!("fix: {fix}"));
    }

    fn confinement(&mut self, Confinement { uid, landlock, cgroup, refused, escapes, .. }: &Confinement) {
        self.row("ok", "workers", format!("run as user {uid}, with no capabilities and no new privileges"));
        match escapes.is_empty() {
            true => self.row("ok", "seccomp", format!("a worker tried and could not {}", refused.join(", "))),
            false => self.row("FAIL", "seccomp", format!("a worker could {}", escapes.join(", "))),
        }
        if *landlock {
            self.row("ok", "landlock", "denies workers the file system");
        } else {
            let text = "this kernel does not enforce it, so seccomp alone denies workers the file system";
            let fix = "add landlock to the kernel's lsm= list (Linux 5.13 or later)";
            self.fixable("warn", "landlock", text, fix);
        }
        if *cgroup {
            self.row("ok", "cgroup", "limits each worker's memory and threads");
        } else {
            let text = "none is delegated to the daemon, so only a guest's shape limits its worker";
            self.fixable("warn", "cgroup", text, "systemd-run --user --property Delegate=yes forkling serve");
        }
    }

    fn buildable(&mut self, subject: &str, built: bool, missing: Vec<MissingTool>) {
        match (built, require(missing)) {
            (true, _) => self.row("ok", subject, "built"),
            (false, Ok(())) => self.row("ok", subject, "will be built on first use, or by `forkling setup`"),
            (false, Err(error)) => self.row("FAIL", subject, error),
        }
    }
}

/// Asks the user's daemon if one runs, and else one in a scratch home.
fn try_confinement(session: &Session) -> Result<Confinement> {
    if let Some(client) = Client::of(&session.home)? {
        return Ok(client.confinement()?);
    }
    let folder = tempfile::tempdir()?;
    let scratch = Session::scratch(folder.path())?;
    let found = scratch.client()?.confinement();
    daemon::stop(&scratch).and(found.map_err(Into::into))
}

/// Exits with 125 if sandboxes could not run as things are.
pub fn doctor(session: &Session) -> Result<u8> {
    let mut report = Report::default();
    let host = Host::choose()?;
    let native = host.kind == HostKind::Native;
    let ability = try_kvm();
    let fix = match ability {
        KvmAbility::UserModeOnly(_) => {
            "for full speed, use a machine with VT-x or AMD-V, or a VM with nested virtualisation"
        }
        _ if fs::exists("/dev/kvm").unwrap_or(false) => "sudo usermod -aG kvm $USER, then log in again",
        _ => "turn on VT-x or AMD-V in the firmware, then sudo modprobe kvm_intel (or kvm_amd)",
    };
    match ability {
        KvmAbility::Linux => report.row("ok", "kvm", "ran kernel code"),
        KvmAbility::UserModeOnly(reason) | KvmAbility::Unusable(reason) => {
            report.fixable(if native { "FAIL" } else { "warn" }, "kvm", reason, fix)
        }
    }
    match check_lazy_paging() {
        Ok(()) => report.row("ok", "userfaultfd", "guests are paged in lazily"),
        Err(_) if !native => report.row("ok", "userfaultfd", "the emulated host has its own"),
        Err(error) => {
            let text = format!("{error}, so memory is loaded before a guest starts");
            report.fixable("warn", "userfaultfd", text, UDEV_FIX);
        }
    }
    if !native {
        let version = command(QEMU).arg("--version").output().ok().filter(|output| output.status.success());
        let version = version.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
        match (version, prerequisites::require_qemu()) {
            (Some(version), _) => report.row("ok", "qemu", version.lines().next().unwrap_or("")),
            (None, Err(error)) => report.row("FAIL", "qemu", error),
            (None, _) => {
                report.row("FAIL", "qemu", format!("`{QEMU} --version` fails; reinstall qemu-system-x86"))
            }
        }
    }
    report.buildable("kernel", session.cache.kernel().is_some(), forkling_guest_kernel::missing_tools());
    for template in Image::ALL.map(Image::name) {
        report.buildable(template, session.cache.has_disk(template), forkling_image::missing_tools());
    }
    if Status::of(&session.home).is_some() || !report.broken && (native || session.cache.kernel().is_some()) {
        match try_confinement(session) {
            Ok(found) => report.confinement(&found),
            Err(error) => report.row("FAIL", "workers", format!("{error:#}")),
        }
    }
    let cost = if native { String::new() } else { format!("; guests run {SLOWDOWN}") };
    report.row("", "host", format!("{}: {}{cost}", host.kind.as_str(), host.reason));
    report.row("", "home", session.home.path().display());
    report.row("", "cache", session.cache.path().display());
    print(table(&report.rows))?;
    Ok(if report.broken { FAILURE } else { 0 })
}
