//! One daemon for all Linux tests, since on the emulated host a template takes long to boot.

use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::common::{Forkling, Outcome};

pub static FORKLING: LazyLock<Forkling> = LazyLock::new(|| {
    let forkling = Forkling::with_templates("linux");
    forkling.serve(&[]);
    forkling
});

static USERS: RwLock<()> = RwLock::new(());

/// Held by a test that leaves the daemon running.
pub fn share() -> RwLockReadGuard<'static, ()> {
    USERS.read().unwrap_or_else(PoisonError::into_inner)
}

/// Held by a test that restarts the daemon, or looks at all that it has.
pub fn alone() -> RwLockWriteGuard<'static, ()> {
    USERS.write().unwrap_or_else(PoisonError::into_inner)
}

/// Removed on drop.
pub struct Sandbox(pub String);

impl Sandbox {
    pub fn create(options: &[&str]) -> Self {
        Self(FORKLING.ok(&[&["create"], options].concat()))
    }

    pub fn base() -> Self {
        Self::create(&["-t", "base"])
    }

    /// Two vCPUs and 5 GiB, a shape that `scripts/boot-templates.sh` has booted.
    pub fn large() -> Self {
        Self::create(&["-t", "base", "--cpus", "2", "--memory", "5G"])
    }

    pub fn exec(&self, options: &[&str], script: &str) -> Outcome {
        FORKLING.run(&[&["exec"], options, &[&self.0, "--", "sh", "-c", script]].concat())
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec(&[], script).ok()
    }

    #[track_caller]
    pub fn eval(&self, code: &str) -> String {
        FORKLING.ok(&["eval", &self.0, code])
    }

    #[track_caller]
    pub fn pause(&self) {
        FORKLING.ok(&["pause", &self.0]);
    }

    #[track_caller]
    pub fn fork(&self, count: usize) -> Vec<Self> {
        FORKLING.ok(&["fork", &self.0, "-n", &count.to_string()]).lines().map(|id| Self(id.into())).collect()
    }

    pub fn inspect(&self) -> serde_json::Value {
        FORKLING.json(&["inspect", &self.0])
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("console of {}:\n{}", self.0, FORKLING.run(&["logs", &self.0]).stdout);
        }
        FORKLING.run(&["rm", &self.0]);
    }
}
