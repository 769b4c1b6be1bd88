//! The processor time of another process, to the nanosecond. `/proc` counts in ticks, which a short life never fills.
#![allow(unsafe_code)] // Two calls that rustix lacks.

use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::Pid;

/// The clock until it is stopped, and its last reading.
pub(crate) struct CpuClock(Mutex<(Option<libc::clockid_t>, Duration)>);

impl CpuClock {
    pub fn of(pid: Pid) -> Self {
        let mut clock = 0;
        // SAFETY: the pointer is to a local of the right type.
        let found = unsafe { libc::clock_getcpuclockid(pid.as_raw_pid(), &raw mut clock) } == 0;
        Self(Mutex::new((found.then_some(clock), Duration::ZERO)))
    }

    pub fn read(&self) -> Duration {
        let (clock, last) = &mut *self.0.lock();
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a local of the right type.
        if clock.is_some_and(|clock| unsafe { libc::clock_gettime(clock, &raw mut time) } == 0) {
            *last = Duration::from_secs(time.tv_sec.cast_unsigned())
                + Duration::from_nanos(time.tv_nsec.cast_unsigned());
        }
        *last
    }

    /// Must come before the process is reaped, since its number may then go to another.
    pub fn stop(&self) {
        self.read();
        self.0.lock().0 = None;
    }
}
