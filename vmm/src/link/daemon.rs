//! A worker's socket to its daemon, over which any of its threads can report the end.
#![allow(unsafe_code)] // Exits without running destructors.

use std::sync::LazyLock;

use super::{Channel, Reply};
use crate::{End, Error};

/// The daemon passes its socket as standard input.
pub(crate) static DAEMON: LazyLock<Channel> = LazyLock::new(|| {
    Channel::new(rustix::stdio::stdin().try_clone_to_owned().expect("standard input is open").into())
});

/// Tells the daemon why, and exits. Any thread may call it.
pub(crate) fn end(ending: End) -> ! {
    let code = i32::from(matches!(ending, End::Failed(_)));
    // If the daemon is gone, there is nobody to tell.
    let _ = DAEMON.send(&Reply::Ended(ending), &[]);
    // SAFETY: ends the process at once, while other threads may still be using its memory.
    unsafe { libc::_exit(code) }
}

pub(crate) fn fail(error: Error) -> ! {
    end(End::Failed(error.to_string()))
}
