//! Runs blocking work for many items on threads of its own.

use std::convert::Infallible;
use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

pub(crate) use forkling_snapshot::try_on_threads;

/// Twice the processors, since starting or pausing a guest is partly waiting.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| 2 * thread::available_parallelism().map_or(1, NonZero::get));

/// Maps `items` in order, on other threads too if there are several.
pub(crate) fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    on_threads(*THREADS, items, work)
}

/// The same with at most so many at a time.
pub(crate) fn on_threads<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let Ok(results) = try_on_threads(threads, items, |item| Ok::<_, Infallible>(work(item)));
    results
}
