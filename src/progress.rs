//! Shows on standard error that a slow step is under way: live on a terminal, as plain lines elsewhere.

use std::cell::{Cell, OnceCell};
use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use forkling_engine::Progress;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

/// A step that is over sooner is not mentioned.
const QUIET: Duration = Duration::from_secs(2);
const BETWEEN_LINES: Duration = Duration::from_secs(30);

fn bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("the template is valid");
    let bar = ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

/// Shows its message until dropped.
pub struct Spinner(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

pub fn spinner(message: impl Into<String>) -> Spinner {
    let message = message.into();
    let (done, finished) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        if finished.recv_timeout(QUIET) != Err(RecvTimeoutError::Timeout) {
            return;
        }
        if !stderr().is_terminal() {
            return eprintln!("forkling: {message}");
        }
        let _bar = bar().with_elapsed(QUIET).with_message(message);
        let _ = finished.recv();
    });
    Spinner(Some((done, thread)))
}

/// Shows the message while `work` runs.
pub fn during<T>(message: &str, work: impl FnOnce() -> T) -> T {
    let _spinner = spinner(message);
    work()
}

impl Drop for Spinner {
    fn drop(&mut self) {
        if let Some((done, thread)) = self.0.take() {
            drop(done);
            let _ = thread.join();
        }
    }
}

/// Shows the progress that `work` reports, with an estimate of the time left for a build that was `started` then.
pub fn build<T>(what: &str, started: Instant, work: impl FnOnce(&dyn Fn(Progress)) -> T) -> T {
    let shown = OnceCell::new();
    let last_line = Cell::new(None::<Instant>);
    work(&|Progress { step, fraction }| {
        let elapsed = started.elapsed();
        let mut status = format!("{step}, {:.0}%", fraction * 100.0);
        if fraction > 0.08 && elapsed > QUIET {
            let left = elapsed.mul_f64((1.0 - fraction).max(0.0) / fraction);
            status += &format!(", about {} left", HumanDuration(left));
        }
        let bar = shown.get_or_init(|| {
            eprintln!("forkling: building {what}");
            bar()
        });
        if stderr().is_terminal() {
            bar.set_message(status);
        } else if last_line.get().is_none_or(|last| last.elapsed() > BETWEEN_LINES) {
            last_line.set(Some(Instant::now()));
            eprintln!("forkling: {status}");
        }
    })
}
