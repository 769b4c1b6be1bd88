//! How much work a test does.
//!
//! `make test-all` runs the short form of each test, and `make test-long` the long form. A test that has no short
//! form goes in a module named `long`, which `make test-all` leaves out. `make test` also leaves out those with
//! `#[ignore = "slow"]`.

use std::sync::LazyLock;

use forkling_engine::{KvmAbility, try_kvm};

/// `short`, which is the default, or `long`. The scripts and `tests/sdk/conftest.py` read it too.
pub const SIZE: &str = "FORKLING_TEST_SIZE";

/// Set for a test that runs inside the emulated host, to the folder that it shares with the outside.
pub const INSIDE: &str = "FORKLING_TEST_FILES";

/// `long` under `make test-long`, and otherwise `short`.
pub fn sized<T>(long: T, short: T) -> T {
    match std::env::var(SIZE).unwrap_or_default().as_str() {
        "long" => long,
        "short" | "" => short,
        other => panic!("{SIZE} must be short or long, not {other:?}"),
    }
}

/// `native` where probe guests run at full speed. Where they are emulated too, that size could take hours.
pub fn by_speed<T>(native: T, emulated: T) -> T {
    static IS_EMULATED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os(INSIDE).is_some() || matches!(try_kvm(), KvmAbility::Unusable(_)));
    if *IS_EMULATED { emulated } else { native }
}
