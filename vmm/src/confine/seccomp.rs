//! The system calls that a worker may make once its machine is built.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, apply_filter_all_threads,
};

use crate::{Doing, Result, other};

#[rustfmt::skip]
const UNRESTRICTED: &[libc::c_long] = &[
    // On descriptors that it already has.
    libc::SYS_read, libc::SYS_write, libc::SYS_pread64, libc::SYS_lseek, libc::SYS_close, libc::SYS_sendto,
    libc::SYS_recvfrom, libc::SYS_sendmsg, libc::SYS_recvmsg, libc::SYS_shutdown, libc::SYS_poll, libc::SYS_ppoll,
    libc::SYS_epoll_ctl, libc::SYS_epoll_wait, libc::SYS_epoll_pwait, libc::SYS_timerfd_settime,
    // On itself.
    libc::SYS_futex, libc::SYS_sched_yield, libc::SYS_brk, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_getpid,
    libc::SYS_gettid, libc::SYS_getrandom, libc::SYS_clock_gettime, libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn, libc::SYS_restart_syscall, libc::SYS_exit, libc::SYS_exit_group,
    // By vCPU threads that are still starting.
    libc::SYS_rseq, libc::SYS_set_robust_list, libc::SYS_sigaltstack, libc::SYS_sched_getaffinity,
];

/// The type and number of each request, from `linux/kvm.h`, `linux/userfaultfd.h` and `asm/ioctls.h`.
#[rustfmt::skip]
const IOCTLS: &[u64] = &[
    // KVM_PRE_FAULT_MEMORY, KVM_RUN, KVM_IRQ_LINE, KVM_KVMCLOCK_CTRL and KVM_GET_XSAVE2. They are tried in order.
    0xaed5, 0xae80, 0xae61, 0xaead, 0xaecf,
    // Getting and setting: interrupt controllers, the clock, registers, special registers, MSRs, the local APIC,
    0xae62, 0xae63, 0xae7b, 0xae7c, 0xae81, 0xae82, 0xae83, 0xae84, 0xae88, 0xae89, 0xae8e, 0xae8f,
    // the run state, events, debug registers, XSAVE and the extended control registers. KVM_SIGNAL_MSI is 0xaea5 too.
    0xae98, 0xae99, 0xae9f, 0xaea0, 0xaea1, 0xaea2, 0xaea4, 0xaea5, 0xaea6, 0xaea7,
    // UFFDIO_REGISTER and FIONBIO.
    0xaa00, 0x5421,
];

fn filter() -> Result<BpfProgram, BackendError> {
    let any_of = |argument, mask: u64, values: &[u64]| {
        let rule = |value: &u64| {
            let test = SeccompCmpOp::MaskedEq(mask);
            SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, *value)?])
        };
        values.iter().map(rule).collect::<Result<Vec<_>, _>>()
    };
    let exactly = |argument, values: &[i32]| {
        let values = Vec::from_iter(values.iter().map(|value| value.cast_unsigned().into()));
        any_of(argument, u32::MAX.into(), &values)
    };
    let not_executable = || any_of(2, libc::PROT_EXEC.cast_unsigned().into(), &[0]);

    let mut rules: BTreeMap<_, _> = UNRESTRICTED.iter().map(|call| (*call, Vec::new())).collect();
    rules.extend([
        (libc::SYS_ioctl, any_of(1, 0xffff, IOCTLS)?),
        (libc::SYS_mmap, not_executable()?),
        (libc::SYS_mprotect, not_executable()?),
        (libc::SYS_madvise, exactly(2, &[libc::MADV_DONTNEED, libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE])?),
        (libc::SYS_fcntl, exactly(1, &[libc::F_GETFD])?),
        (libc::SYS_prctl, exactly(0, &[libc::PR_SET_THP_DISABLE, libc::PR_SET_NAME])?),
        (libc::SYS_tgkill, exactly(0, &[rustix::process::getpid().as_raw_pid()])?),
    ]);
    // A refusal rather than death: a C library that tries some other call must not cost a sandbox its state.
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

pub(crate) fn restrict_system_calls() -> Result<()> {
    let applied = filter().map_err(other).and_then(|filter| apply_filter_all_threads(&filter).map_err(other));
    applied.doing("apply the seccomp filter")
}
