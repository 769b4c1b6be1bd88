//! Linux in kept workers and standbys.

use std::time::{Duration, Instant, SystemTime};

use crate::common::size::sized;
use crate::common::{Random, eventually};
use crate::shared::{FORKLING, Sandbox, alone};

const BLOCKS: usize = 16;

/// Blocks of memory and of disk, each filled with one byte, and a process on each vCPU that keeps checking and
/// rewriting memory and disk of its own.
const BUSY: &str = r#"
import mmap, os, subprocess, sys, time
SIZE = 1 << 18
memory = mmap.mmap(-1, 16 * SIZE)
disk, buffer = os.open('/root/blocks', os.O_RDWR | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, SIZE)
os.truncate(disk, 16 * SIZE)
def write(block, byte):
    memory[block * SIZE:(block + 1) * SIZE] = bytes([byte]) * SIZE
def save(block, byte):
    buffer[:] = bytes([byte]) * SIZE
    os.pwrite(disk, buffer, block * SIZE)
def only_byte(block):
    assert block == block[:1] * SIZE
    return block[0]
def contents():
    found = [only_byte(memory[block * SIZE:(block + 1) * SIZE]) for block in range(16)]
    for block in range(16):
        os.preadv(disk, [buffer], block * SIZE)
        found.append(only_byte(buffer[:]))
    for process in churners:
        process.stdin.write(b'.')
        assert process.stdout.read(1) == b'.'
    return found
CHURN = '''
import itertools, mmap, os, select, sys
os.sched_setaffinity(0, {int(sys.argv[1])})
file = os.open('/root/churn' + sys.argv[1], os.O_RDWR | os.O_CREAT | os.O_DIRECT)
blocks, copy = [mmap.mmap(-1, 1 << 16) for _ in range(32)], mmap.mmap(-1, 1 << 16)
os.truncate(file, 32 << 16)
for turn in itertools.count():
    for place, block in enumerate(blocks):
        os.preadv(file, [copy], place << 16)
        assert block[:] == copy[:] == bytes([turn % 256]) * len(block)
        block[:] = bytes([(turn + 1) % 256]) * len(block)
        os.pwrite(file, block, place << 16)
    if select.select([0], [], [], 0)[0]:
        os.write(1, os.read(0, 1))
'''
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
churners = [subprocess.Popen([sys.executable, '-S', '-c', CHURN, cpu], **pipes) for cpu in '01']
"#;

/// The byte in each block of memory, and then of disk.
type Model = [u64; 2 * BLOCKS];

fn check(sandbox: &Sandbox, model: &Model) {
    assert_eq!(sandbox.eval("print(contents())"), format!("{model:?}"), "in {}", sandbox.0);
}

#[test]
#[ignore = "slow"]
fn every_busy_guest_in_a_random_tree_has_its_own_memory_and_disk() {
    let _alone = alone();
    let (first, mut random) = (Sandbox::large(), Random(1));
    first.eval(BUSY);
    let checkpoint = |sandbox: &Sandbox| Sandbox(FORKLING.ok(&["checkpoint", &sandbox.0]));
    let mut checkpoints: Vec<(Sandbox, Model)> = vec![(checkpoint(&first), [0; _])];
    let mut sandboxes: Vec<(Sandbox, Model)> = vec![(first, [0; _])];
    // Each operation comes once in every round, in a random order.
    for _ in 0..sized(8, 1) {
        let mut operations = Vec::from_iter(0..8);
        while !operations.is_empty() {
            let (index, source) = (random.index(sandboxes.len()), random.index(checkpoints.len()));
            let (sandbox, model) = &mut sandboxes[index];
            let [block, on_disk] = [(); 2].map(|()| random.index(BLOCKS));
            let byte = 1 + random.below(255);
            sandbox.eval(&format!("write({block}, {byte}); save({on_disk}, {byte});"));
            (model[block], model[BLOCKS + on_disk]) = (byte, byte);
            let mut child = None;
            match operations.swap_remove(random.index(operations.len())) {
                0 | 1 => child = Some((sandbox.fork(1).remove(0), *model)),
                2 => child = Some((checkpoints[source].0.fork(1).remove(0), checkpoints[source].1)),
                3 => checkpoints.push((checkpoint(sandbox), *model)),
                4 | 5 => {
                    FORKLING.ok(&["rollback", &sandbox.0, &checkpoints[source].0.0]);
                    *model = checkpoints[source].1;
                }
                6 => sandbox.pause(),
                _ => {
                    sandbox.pause();
                    FORKLING.ok(&["gc"]);
                }
            }
            check(sandbox, model);
            sandboxes.extend(child);
            // Every guest keeps two processors busy.
            if sandboxes.len() > 2 {
                let (sandbox, model) = sandboxes.remove(random.index(sandboxes.len()));
                check(&sandbox, &model);
            }
        }
    }
    sandboxes.iter().for_each(|(sandbox, model)| check(sandbox, model));
}

const WAITERS: &str = r#"
import os, socket, threading, time
slept = []
def sleep(seconds):
    start = time.monotonic()
    time.sleep(seconds)
    slept.append(time.monotonic() - start)
near, far = socket.socketpair()
listener = socket.create_server(('127.0.0.1', 0))
client = socket.create_connection(listener.getsockname())
server = listener.accept()[0]
near.send(b'unix'); client.send(b'tcp')
def put(text):
    with open('/root/note', 'w') as file:
        file.write(text); file.flush(); os.fsync(file.fileno())
def get():
    with open('/root/note') as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()
put('before')
"#;

/// Checks the clocks, the timers, the sockets and the disk of a guest that has run for at most `lived` since
/// its monotonic clock showed `uptime`.
fn check_restored(sandbox: &Sandbox, uptime: &str, lived: impl Fn() -> Duration) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (before, date, after) = (now(), sandbox.eval("time.time()").parse::<f64>().unwrap(), now());
    assert!(before - 1.0 < date && date < after + 1.0, "{date} is not between {before} and {after}");
    let passed: f64 = sandbox.eval(&format!("time.monotonic() - {uptime}")).parse().unwrap();
    assert!(0.0 < passed && passed < lived().as_secs_f64() + 0.05, "{passed} s of {:?}", lived());
    assert_eq!(sandbox.eval("sleeper.join(); slept[-1] >= 4"), "True");
    let hop = "times = [(os.sched_setaffinity(0, {n % 2}), time.monotonic_ns())[1] for n in range(20)]";
    assert_eq!(sandbox.eval(&format!("{hop}; times == sorted(times)")), "True");
    let peek = "far.recv(9, socket.MSG_PEEK), server.recv(9, socket.MSG_PEEK), get()";
    assert_eq!(sandbox.eval(peek), "(b'unix', b'tcp', 'before')");
    assert_eq!(
        sandbox.sh("dmesg | grep -Eiw 'lockup|stalls?|unstable' || cat /proc/sys/kernel/tainted"),
        "0"
    );
}

#[test]
#[ignore = "slow"]
fn timers_clocks_sockets_and_the_disk_are_right_in_a_kept_worker_and_after_a_rollback() {
    let _alone = alone();
    let sandbox = Sandbox::large();
    sandbox.eval(WAITERS);
    let start_sleeper =
        "sleeper = threading.Thread(target=sleep, args=(4,)); sleeper.start(); time.monotonic()";
    let pid = sandbox.inspect()["worker"]["pid"].clone();
    // KVM treats a clock that is set back by less than a second differently. The long pause outlasts the timer,
    // and the time that the kernel lets a processor stand still without a warning.
    for pause in [Duration::from_millis(500), Duration::from_secs(25)] {
        let (started, uptime) = (Instant::now(), sandbox.eval(start_sleeper));
        sandbox.pause();
        std::thread::sleep(pause);
        check_restored(&sandbox, &uptime, || started.elapsed() - pause);
        assert_eq!(sandbox.inspect()["worker"]["pid"], pid);
    }

    let (started, uptime) = (Instant::now(), sandbox.eval(start_sleeper));
    let checkpoint = Sandbox(FORKLING.ok(&["checkpoint", &sandbox.0]));
    let until_sealed = started.elapsed();
    FORKLING.ok(&["gc"]);
    // The first is in a new worker, and the second in a standby.
    for _ in 0..2 {
        sandbox.eval("put('after'); far.recv(9); server.close()");
        let back = Instant::now();
        FORKLING.ok(&["rollback", &sandbox.0, &checkpoint.0]);
        check_restored(&sandbox, &uptime, || until_sealed + back.elapsed());
        eventually("a standby was made", || FORKLING.client().caches().unwrap().standbys == 1);
    }
}
