//! The steps at which tests make Forkling die or fail. Only builds with the feature `failpoints` have them.

use std::io;

/// `kill:N` or `error:N`: at the step after N others, die of SIGKILL or report an I/O error.
pub const FAILPOINT_VARIABLE: &str = "FORKLING_FAILPOINT";

/// Marks the moment before `step`, which changes what is stored.
pub fn failpoint(step: &str) -> io::Result<()> {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU64, Ordering};

    static PASSED: AtomicU64 = AtomicU64::new(0);
    static PLAN: LazyLock<Option<(bool, u64)>> = LazyLock::new(|| {
        let plan = std::env::var(FAILPOINT_VARIABLE).ok()?;
        let (action, number) = plan.split_once(':')?;
        Some((action == "kill", number.parse().ok()?))
    });
    if cfg!(feature = "failpoints")
        && let Some((kill, number)) = *PLAN
        && PASSED.fetch_add(1, Ordering::Relaxed) == number
    {
        eprintln!("failpoint: {step}");
        if kill {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
        }
        return Err(rustix::io::Errno::IO.into());
    }
    Ok(())
}
