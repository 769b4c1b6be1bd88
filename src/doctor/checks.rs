//! The quick checks: KVM, userfaultfd, the tools and the workers' confinement.

use std::fs;

use anyhow::Result;
use forkling_emulator::{QEMU, processors, qemu_version};
use forkling_engine::{Confinement, KvmAbility, check_lazy_paging, try_kvm};
use forkling_guest_kernel::MissingTool;
use forkling_guest_kernel::cache::require;
use forkling_image::Image;
use forkling_server::{Client, HostKind, Status};

use super::findings::{Findings, Verdict};
use crate::session::Session;
use crate::{daemon, prerequisites};

const UDEV_FIX: &str = "echo 'KERNEL==\"userfaultfd\", GROUP=\"kvm\", MODE=\"0660\"' | \
    sudo tee /etc/udev/rules.d/99-forkling.rules && sudo udevadm trigger --name-match=userfaultfd";
const OLD_KERNEL_FIX: &str = "run Linux 6.1 or later, which has /dev/userfaultfd (on Ubuntu 22.04: \
    sudo apt-get install linux-generic-hwe-22.04), or sudo sysctl vm.unprivileged_userfaultfd=1";

pub fn check(session: &Session, host: HostKind, findings: &mut Findings) -> Result<()> {
    let is_native = host == HostKind::Native;
    check_kvm(is_native, findings);
    check_paging(is_native, findings);
    if !is_native {
        check_qemu(findings);
    }
    let has_kernel = prerequisites::has_kernel(&session.cache)?;
    check_buildable("kernel", has_kernel, forkling_guest_kernel::missing_tools(), findings);
    for template in Image::USUAL.map(Image::name) {
        check_buildable(
            template,
            session.cache.has_disk(template),
            forkling_image::missing_tools(),
            findings,
        );
    }
    if Status::of(&session.home).is_some() || !findings.has_failure() && (is_native || has_kernel) {
        match try_confinement(session) {
            Ok(found) => describe_confinement(&found, findings),
            Err(error) => {
                let fix = "run `forkling serve --log-level debug`, which shows why a worker does not start";
                findings.add_with_fix(Verdict::Fail, "workers", format!("{error:#}"), fix);
            }
        }
    }
    Ok(())
}

fn check_kvm(is_native: bool, findings: &mut Findings) {
    let (reason, fix) = match try_kvm() {
        KvmAbility::Linux => return findings.add(Verdict::Ok, "kvm", "ran kernel code"),
        KvmAbility::UserModeOnly(reason) => {
            (reason, "for full speed, use a machine with VT-x or AMD-V, or a VM with nested virtualisation")
        }
        KvmAbility::Unusable(reason) if fs::exists("/dev/kvm").unwrap_or(false) => {
            (reason, "sudo usermod -aG kvm $USER, then log in again")
        }
        KvmAbility::Unusable(reason) => {
            (reason, "turn on VT-x or AMD-V in the firmware, then sudo modprobe kvm_intel (or kvm_amd)")
        }
    };
    findings.add_with_fix(if is_native { Verdict::Fail } else { Verdict::Warn }, "kvm", reason, fix);
}

fn check_paging(is_native: bool, findings: &mut Findings) {
    match check_lazy_paging() {
        Ok(()) => findings.add(Verdict::Ok, "userfaultfd", "guests are paged in lazily"),
        Err(_) if !is_native => findings.add(Verdict::Ok, "userfaultfd", "the emulated host has its own"),
        Err(error) => {
            let text = format!("{error}, so memory is loaded before a guest starts");
            let fix = if fs::exists("/dev/userfaultfd").unwrap_or(false) { UDEV_FIX } else { OLD_KERNEL_FIX };
            findings.add_with_fix(Verdict::Warn, "userfaultfd", text, fix);
        }
    }
}

fn check_qemu(findings: &mut Findings) {
    match (qemu_version(), prerequisites::require_qemu()) {
        (Some(version), _) => {
            let count = processors(false);
            let text = format!("{version}, with {count} processor{}", if count == 1 { "" } else { "s" });
            findings.add(Verdict::Ok, "qemu", text);
        }
        (None, Err(error)) => findings.add(Verdict::Fail, "qemu", error),
        (None, _) => {
            findings.add(
                Verdict::Fail,
                "qemu",
                format!("`{QEMU} --version` fails; reinstall qemu-system-x86"),
            );
        }
    }
}

fn check_buildable(subject: &str, is_built: bool, missing: Vec<MissingTool>, findings: &mut Findings) {
    match (is_built, require(missing)) {
        (true, _) => findings.add(Verdict::Ok, subject, "built"),
        (false, Ok(())) => {
            findings.add(Verdict::Ok, subject, "will be built on first use, or by `forkling setup`")
        }
        (false, Err(error)) => findings.add(Verdict::Fail, subject, error),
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

fn describe_confinement(found: &Confinement, findings: &mut Findings) {
    let Confinement { uid, landlock, cgroup, refused, escapes, .. } = found;
    findings.add(
        Verdict::Ok,
        "workers",
        format!("run as user {uid}, with no capabilities and no new privileges"),
    );
    if escapes.is_empty() {
        findings.add(Verdict::Ok, "seccomp", format!("a worker tried and could not {}", refused.join(", ")));
    } else {
        let fix = "run no untrusted code here, and report it as a bug";
        findings.add_with_fix(
            Verdict::Fail,
            "seccomp",
            format!("a worker could {}", escapes.join(", ")),
            fix,
        );
    }
    if *landlock {
        findings.add(Verdict::Ok, "landlock", "denies workers the file system");
    } else {
        let text = "this kernel does not enforce it, so seccomp alone denies workers the file system";
        let fix = "add landlock to the kernel's lsm= list (Linux 5.13 or later)";
        findings.add_with_fix(Verdict::Warn, "landlock", text, fix);
    }
    if *cgroup {
        findings.add(Verdict::Ok, "cgroup", "limits each worker's memory and threads");
    } else {
        let text = "none is delegated to the daemon, so only a guest's shape limits its worker";
        let fix = "systemd-run --user --property Delegate=yes forkling serve";
        findings.add_with_fix(Verdict::Warn, "cgroup", text, fix);
    }
}
