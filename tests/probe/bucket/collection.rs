//! Collection in the bucket, with the shortest grace time that there is.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::Machine;
use crate::common::eventually;
use crate::common::s3::S3;
use crate::twin::MIB;

const GRACE: Duration = Duration::from_secs(6);

#[test]
#[ignore = "slow"]
fn collection_frees_what_nothing_needs_and_nothing_that_another_daemon_is_using() {
    let s3 = S3::with_times(30, GRACE.as_secs().try_into().unwrap());
    let [a, b] = Machine::pair(&s3, "collect");
    let (parent, garbage, mut busy) = (a.paused(2048), a.paused(8192), b.paused(64));
    // It has fetched next to nothing when its parent goes.
    let mut child = parent.fork(&b, 1).remove(0);
    [&parent, &garbage].into_iter().for_each(|twin| a.remove(&twin.id).unwrap());
    assert!(s3.bytes_in("layers") > 40 * MIB);

    let (is_done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0..).take_while(|_| !is_done.load(SeqCst)) {
                let machine = [&a, &b][usize::from(round % 2 == 0)];
                busy.write(machine, round % 64, 4, round);
                machine.pause(&busy.id).unwrap();
                sleep(Duration::from_millis(500));
            }
        });
        let collector = scope.spawn(|| {
            eventually("the garbage was freed", || {
                sleep(Duration::from_millis(500));
                // On a busy machine, one can take too long for so short a grace time.
                a.collect().is_ok() && start.elapsed() > 3 * GRACE && s3.bytes_in("layers") < 12 * MIB
            });
        });
        let outcome = collector.join();
        is_done.store(true, SeqCst);
        outcome.unwrap();
    });
    child.check(&b, 0, 2100);
    b.forkling.ok(&["drain"]);
    drop((a, b));

    let fresh = Machine::on(&s3, "collect-c", &[]);
    assert!(fresh.forkling.ok(&["verify"]).ends_with("all is sound"));
    child.check(&fresh, 0, 2100);
    busy.check(&fresh, 0, 100);
}
