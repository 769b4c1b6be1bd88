//! Which QEMU is installed, and how many processors it can be trusted with.

use std::num::NonZero;
use std::process::Command;
use std::sync::LazyLock;

/// The name of QEMU's program, which must be on the `PATH`.
pub const QEMU: &str = "qemu-system-x86_64";

/// With two processors, QEMU 7.2 now and then enters a nested guest with the host's own registers, within a dozen
/// forks under load. This is the first version that was tried and does not.
const FIRST_WITH_SEVERAL: u32 = 10;

/// More would mostly wait for each other: QEMU's devices have one lock.
const MOST_PROCESSORS: usize = 8;

/// The first line that QEMU prints of its version, if it runs.
pub fn qemu_version() -> Option<&'static str> {
    static VERSION: LazyLock<Option<String>> = LazyLock::new(|| {
        let output =
            Command::new(QEMU).arg("--version").output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).lines().next()?.to_owned())
    });
    VERSION.as_deref()
}

/// How many processors the emulated host has. The counted clock works only with one.
pub fn processors(counted_clock: bool) -> usize {
    if counted_clock || !qemu_version().is_some_and(is_right_with_several) {
        return 1;
    }
    std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_PROCESSORS)
}

fn is_right_with_several(version: &str) -> bool {
    let major = version.split_once("version ").and_then(|(_, number)| number.split('.').next()?.parse().ok());
    major.is_some_and(|major: u32| major >= FIRST_WITH_SEVERAL)
}

#[cfg(test)]
mod tests {
    use super::is_right_with_several;

    #[test]
    fn only_a_known_version_from_10_gets_several_processors() {
        assert!(is_right_with_several("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)"));
        assert!(!is_right_with_several("QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7)"));
        assert!(!is_right_with_several("something else"));
    }
}
