//! Spreads a large job over the processors, and keeps a small one on the calling thread.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Result;

/// A thread is worth starting for this many pages.
const PAGES_PER_THREAD: usize = 128;
/// Memory bandwidth runs out before processors do.
const MAX_THREADS: usize = 8;
/// The threads for work that mostly waits for a bucket.
pub(crate) const MAX_REQUESTS: usize = 16;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS));

/// Maps `items`, which cover `pages` pages in all, in order. Each thread has one `S` as scratch space.
pub(crate) fn map<T: Sync, S: Default, R: Send>(
    items: &[T],
    pages: usize,
    work: impl Fn(&mut S, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    fan_out((pages / PAGES_PER_THREAD).min(*THREADS), items, work)
}

/// Maps `items` in order, on up to `threads` threads including the caller's. No further item is begun once one has failed.
pub fn try_on_threads<T: Sync, R: Send, E: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    fan_out(threads, items, |(): &mut (), item| work(item))
}

/// The same, and each thread has one `S` as scratch space.
///
/// A shared work-stealing pool would not do: work that holds a lock could be handed a job that needs it.
fn fan_out<T: Sync, S: Default, R: Send, E: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&mut S, &T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let next = AtomicUsize::new(0);
    let run = || {
        let mut scratch = S::default();
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return Ok(done) };
            let result = work(&mut scratch, item);
            if result.is_err() {
                // Leaves nothing for the other threads to take.
                next.store(items.len(), Ordering::Relaxed);
            }
            done.push((index, result?));
        }
    };
    let mut done = thread::scope(|scope| -> Result<_, E> {
        // A thread that cannot start only makes the job slower.
        let helpers: Vec<_> = (1..threads.min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, run).ok())
            .collect();
        let mut done = run()?;
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(done)
    })?;
    done.sort_unstable_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
