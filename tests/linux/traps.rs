//! The ways in which restored guests are known to go wrong, and what must differ between clones.

use std::fs;
use std::io::Read;
use std::time::{Duration, Instant, SystemTime};

use forkling_protocol::{Command, JobRequest, Request, client};

use crate::common::eventually;
use crate::common::size::sized;
use crate::shared::{FORKLING, Sandbox, alone, share};

const SLEEPER: &str = "
import threading, time
ticks = 0
def tick():
    global ticks
    while True:
        time.sleep(0.1)
        ticks += 1
threading.Thread(target=tick, daemon=True).start()
";

#[test]
fn timers_fire_after_every_restore_of_a_sleeping_or_idle_guest() {
    let _share = share();
    let mut sandbox = Sandbox::base();
    sandbox.pause();
    sandbox.sh("sleep 0.1");
    sandbox.eval(SLEEPER);
    for round in 0..sized(12, 3) {
        if round % 3 == 0 {
            sandbox.pause()
        } else {
            sandbox = sandbox.fork(1).remove(0)
        }
        sandbox.eval("seen = ticks\nwhile ticks < seen + 2: time.sleep(0.05)");
    }
}

#[test]
#[ignore = "slow"]
fn a_busy_guest_restored_much_later_has_the_right_date_equal_clocks_and_no_lock_up() {
    let _share = share();
    let sandbox = Sandbox::large();
    sandbox.exec(&["-d"], "while :; do :; done").ok();
    let (started, uptime) = (Instant::now(), sandbox.eval("import os, time; time.monotonic()"));
    sandbox.pause();
    // Longer than the kernel lets a processor stand still without a warning.
    let pause = Duration::from_secs(25);
    std::thread::sleep(pause);

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (before, date, after) = (now(), sandbox.eval("time.time()").parse::<f64>().unwrap(), now());
    assert!(before - 1.0 < date && date < after + 1.0, "{date} is not between {before} and {after}");
    let lived: f64 = sandbox.eval(&format!("time.monotonic() - {uptime}")).parse().unwrap();
    assert!(0.0 < lived && lived < (started.elapsed() - pause).as_secs_f64() + 1.0, "{lived} s");
    sandbox.sh("pkill -f 'do :; don[e]'");
    let hop = "times = [(os.sched_setaffinity(0, {n % 2}), time.monotonic_ns())[1] for n in range(60)]; times == sorted(times)";
    assert_eq!(sandbox.eval(hop), "True");
    assert_eq!(
        sandbox.sh("dmesg | grep -Eiw 'lockup|stalls?|unstable' || cat /proc/sys/kernel/tainted"),
        "0"
    );
}

/// Three threads keep requests in flight, and each checks that it reads back what it last wrote.
const CHURN: &str = "
import mmap, os, threading
rounds, stop = [0, 0, 0], False
def churn(number):
    file, buffer = os.open(f'/root/{number}', os.O_RDWR | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 1 << 16)
    while not stop:
        contents = bytes([1 + rounds[number] % 255]) * len(buffer)
        buffer[:] = contents
        os.pwrite(file, buffer, rounds[number] % 16 << 16)
        buffer[:] = bytes(len(buffer))
        os.preadv(file, [buffer], rounds[number] % 16 << 16)
        assert buffer[:] == contents
        rounds[number] += 1
threads = [threading.Thread(target=churn, args=(number,)) for number in range(3)]
for thread in threads: thread.start()
def goes_on():
    seen = list(rounds)
    while any(now < then + 3 for now, then in zip(rounds, seen)):
        assert all(thread.is_alive() for thread in threads)
        threads[0].join(0.05)
";

#[test]
fn no_disk_request_in_flight_is_lost_in_a_seal() {
    let _share = share();
    let mut sandbox = Sandbox::base();
    sandbox.eval(CHURN);
    for round in 0..sized(6, 3) {
        if round % 3 == 2 {
            sandbox.pause()
        } else {
            sandbox = sandbox.fork(1).remove(0)
        }
        sandbox.eval("goes_on()");
    }
}

#[test]
fn connections_that_open_block_and_close_during_a_seal_end_and_new_ones_work() {
    let _share = share();
    let (sandbox, client) = (Sandbox::base(), FORKLING.client());
    for _ in 0..sized(2, 1) {
        let open = |script: &str| {
            let mut stream = client.connect(&sandbox.0).unwrap();
            let argv = ["sh", "-c", script].map(str::to_owned).to_vec();
            let command = Command { argv, ..Command::default() };
            let start = JobRequest::Start { command, base_env: Default::default(), tag: None };
            client::send(&mut stream, Request::Job(start)).unwrap();
            stream
        };
        let (silent, mut blocked) = (client.connect(&sandbox.0).unwrap(), open("head -c 20M /dev/zero"));
        blocked.read_exact(&mut [0; 100_000]).unwrap();
        drop(open("true"));
        let opening = open("sleep 1000");
        assert_eq!(sandbox.fork(1)[0].sh("echo child"), "child");
        sandbox.pause();
        for mut stream in [silent, blocked, opening] {
            // A reset is as good an end as any.
            let _ = stream.read_to_end(&mut Vec::new());
        }
        assert_eq!(sandbox.sh("pkill -x head; echo resumed"), "resumed");
    }
}

#[test]
fn while_the_host_refuses_writes_a_guest_waits_and_loses_none() {
    let _alone = alone();
    let (sandbox, scratch) = (Sandbox::base(), FORKLING.home.path().join("scratch"));
    sandbox.pause();
    fs::remove_dir(&scratch).unwrap();
    let pid = sandbox.exec(&["-d"], "yes | dd of=big bs=1M count=24 iflag=fullblock oflag=direct").ok();
    eventually("the host refused a write", || FORKLING.logged().contains("the guest will wait"));
    sandbox.pause();
    fs::create_dir(&scratch).unwrap();
    let script = format!(
        "while kill -0 {pid} 2> /dev/null; do sleep 0.2; done; dd if=big bs=1M iflag=direct status=none | cksum"
    );
    assert_eq!(sandbox.sh(&script), sandbox.sh("yes | head -c 24M | cksum"));
}
