//! One change to the kernel's source, which works around a fault of QEMU's on the emulated host.
//!
//! QEMU's `vmrun` leaves an injected interrupt's number behind as a pending exception, and delivers it again at
//! its next kick, even if the guest has interrupts off by then. The guest then deadlocks or panics. Leaving the
//! guest clears that number, so KVM is made to leave at once after each injection, by an interrupt to itself.
//! Guests never run this code, since they are not offered virtualisation.

/// The file to change, within the source tree.
pub(crate) const FILE: &str = "arch/x86/kvm/svm/svm.c";

/// How the call that enters the guest starts, in every version from Linux 6.1.
const ENTRY: &str = "\n\tsvm_vcpu_enter_exit(vcpu";

pub(crate) const ADDITION: &str = "
\tif ((svm->vmcb->control.event_inj & (SVM_EVTINJ_VALID | SVM_EVTINJ_TYPE_MASK)) ==
\t    (SVM_EVTINJ_VALID | SVM_EVTINJ_TYPE_INTR))
\t\tsmp_send_reschedule(vcpu->cpu);
";

/// The new contents of [`FILE`], or `None` unless it has exactly one place for the change.
pub(crate) fn apply(source: &str) -> Option<String> {
    let (before, after) = source.split_once(ENTRY)?;
    (!after.contains(ENTRY)).then(|| [before, ADDITION, ENTRY, after].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_change_goes_before_the_one_call_that_enters_the_guest() {
        let definition = "static noinstr void svm_vcpu_enter_exit(struct kvm_vcpu *vcpu)\n{\n}\n";
        let call = "\n\tsvm_vcpu_enter_exit(vcpu, flag);\n";
        assert_eq!(apply(&[definition, call].concat()), Some([definition, ADDITION, call].concat()));
        assert_eq!(apply(definition), None);
        assert_eq!(apply(&[call, call].concat()), None);
    }
}
