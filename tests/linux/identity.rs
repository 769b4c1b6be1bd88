//! What is new in each fork: its randomness and its name.

use std::collections::HashSet;

use crate::common::eventually;
use crate::shared::{FORKLING, Sandbox, share};

#[track_caller]
fn assert_all_differ(lines: &[String], words_in_each: usize) {
    let words: HashSet<_> = lines.iter().flat_map(|line| line.split_whitespace()).collect();
    assert_eq!(words.len(), lines.len() * words_in_each, "{lines:#?}");
}

#[test]
#[ignore = "slow"]
fn forks_differ_in_identity_and_in_every_generator_that_nobody_seeded() {
    let _share = share();
    let (parent, stranger) = (Sandbox::create(&[]), Sandbox::create(&[]));
    let set_up = "import copy, numpy, os, random, socket, ssl, tempfile\n\
        plain, modern, _ = random.Random(), numpy.random.default_rng(), (ssl.RAND_bytes(8), tempfile.mktemp())\n\
        restored = numpy.random.default_rng()\n\
        restored.bit_generator.state = numpy.random.default_rng(2).bit_generator.state\n\
        seeded = [random.Random(1), copy.deepcopy(random.Random(1)), numpy.random.default_rng(1), restored]";
    let traits = |sandbox: &Sandbox| {
        sandbox.eval(
            "print(os.urandom(16).hex(), socket.gethostname(), open('/etc/machine-id').read().strip(), random.random(), \
            numpy.random.random(), plain.random(), modern.random(), ssl.RAND_bytes(8).hex(), tempfile.mktemp())",
        )
    };
    parent.eval(set_up);
    stranger.eval(set_up);
    let children = parent.fork(2);
    assert_all_differ(&[&parent, &stranger, &children[0], &children[1]].map(traits), 9);
    let seeded = "[generator.random() for generator in seeded]";
    assert_eq!(children[0].eval(seeded), parent.eval(seeded));

    let states = "hash(random.getstate()[1]), numpy.random.get_state()[1].sum(), socket.gethostname(), open('/etc/machine-id').read()";
    let before = parent.eval(states);
    parent.pause();
    assert_eq!(parent.eval(states), before);

    parent.eval("random.seed(1); numpy.random.seed(1)");
    let drawn = parent.fork(1)[0].eval("random.random(), numpy.random.random()");
    assert_eq!(drawn, "(0.13436424411240122, 0.417022004702574)");
}

#[test]
#[ignore = "slow"]
fn openssl_differs_in_any_process_and_other_generators_can_use_a_hook() {
    let _share = share();
    let parent = Sandbox::base();
    // A server of the user's own, which answers through a pipe.
    let server = "import os, random, signal, ssl
ssl.RAND_bytes(8)
signal.signal(signal.SIGUSR1, lambda *_: random.seed())
open('/tmp/pid', 'w').write(str(os.getpid()))
while open('/tmp/ask').read():
    print(ssl.RAND_bytes(8).hex(), random.random(), file=open('/tmp/answer', 'w'))";
    parent.sh("mkfifo -m 666 /tmp/ask /tmp/answer; mkdir -p /etc/forkling/after-fork.d; cd /etc/forkling/after-fork.d
        printf '#!/bin/sh\\nexit 1\\n' >1-fails
        printf '#!/bin/sh\\nsleep 1; kill -USR1 $(cat /tmp/pid); hostname >>/tmp/hooked\\n' >2-reseeds
        chmod +x *");
    FORKLING.ok(&["exec", "-d", &parent.0, "--", "sudo", "-u", "user", "env", "-i", "python3", "-c", server]);
    let ask = |sandbox: &Sandbox| sandbox.sh("echo >/tmp/ask; cat /tmp/answer");
    ask(&parent);
    let children = parent.fork(2);
    assert_all_differ(&[&parent, &children[0], &children[1]].map(ask), 2);
    children[0].pause();
    assert_eq!(children[0].sh("cat /tmp/hooked"), children[0].0);
    assert_eq!(
        FORKLING.ok(&["diff", &parent.0, &children[0].0, "/tmp", "/etc"]).split_whitespace().last(),
        Some("/tmp/hooked")
    );
}

#[test]
#[ignore = "slow"]
fn the_files_in_etc_are_ordinary_and_a_fork_changes_only_its_own_lines() {
    let _share = share();
    let parent = Sandbox::base();
    parent.sh("sed -i '1i 10.1.2.3 db' /etc/hosts && sed -i '$a options ndots:2' /etc/resolv.conf
        mv /etc/hostname /tmp && rm /etc/machine-id && ! grep ' /etc/' /proc/mounts");
    let child = parent.fork(1).remove(0);
    let look = format!(
        "cat /etc/hostname; wc -c </etc/machine-id; tail -n 1 /etc/resolv.conf
        getent ahostsv4 db {} | awk '/STREAM/ {{ print $1 }}'; grep -c 127.0.1.1 /etc/hosts",
        child.0
    );
    let expected = format!("{}\n33\noptions ndots:2\n10.1.2.3\n127.0.1.1\n1", child.0);
    assert_eq!(child.sh(&look), expected);

    let grandchild = child.fork(1).remove(0);
    assert_eq!(FORKLING.ok(&["diff", &child.0, &grandchild.0, "/etc"]), "");
    grandchild.sh("echo '10.1.2.4 cache' >>/etc/hosts");
    let patch = FORKLING.ok(&["diff", "--patch", &child.0, &grandchild.0, "/etc"]);
    assert!(patch.ends_with("+10.1.2.4 cache") && !patch.contains("127.0.1.1"), "{patch}");

    FORKLING.ok(&["resume", "--reboot", &child.0]);
    assert_eq!(child.sh(&look), expected);
}

/// A processor takes a pending interrupt before its next instruction in user mode, so no process draws before this.
#[test]
fn the_kernel_reseeds_from_an_interrupt_that_a_fork_starts_with() {
    let _share = share();
    let parent = Sandbox::base();
    let count = |sandbox: &Sandbox, script| sandbox.sh(script).parse::<u32>().unwrap();
    let interrupts = "awk '/PLT:/ { print $2 }' /proc/interrupts";
    let reseeds = "dmesg | grep -c 'reseeded due to virtual machine fork'";
    // Each start reseeds twice: from the interrupt, and later from the stock driver's work queue.
    let is_reseeded = |sandbox: &Sandbox| count(sandbox, reseeds) == 2 * count(sandbox, interrupts);
    eventually("the parent was reseeded", || is_reseeded(&parent));
    let child = parent.fork(1).remove(0);
    assert_eq!(count(&child, interrupts), count(&parent, interrupts) + 1);
    eventually("the fork was reseeded", || is_reseeded(&child));
}

mod long {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    use super::*;

    /// Reads the clock and then draws, until its host name changes. Half of the time it lets nothing else run.
    const DRAWS: &str = "
import os, time
name, draws = os.uname().nodename, []
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(99))
print('drawing', flush=True)
while os.uname().nodename == name:
    began = time.monotonic()
    while time.monotonic() < began + 0.1:
        draws.append(f'{time.monotonic_ns()} {os.urandom(8).hex()}')
        sum(range(20_000))
    time.sleep(0.1)
open('/tmp/part', 'w').write('\\n'.join(draws))
os.rename('/tmp/part', '/tmp/draws')
";

    /// Two forks have the same clock readings up to the fork, so a draw that follows different readings was made after it.
    #[test]
    fn no_process_draws_before_the_kernel_is_reseeded() {
        let _share = share();
        let parent = Sandbox::create(&["-t", "base", "--cpus", "1"]);
        let mut command = FORKLING.command(&["exec", &parent.0, "--", "python3", "-c", DRAWS]);
        let mut drawer = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(drawer.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "drawing");

        let draws = |child: &Sandbox| child.sh("until [ -e /tmp/draws ]; do sleep 0.1; done; cat /tmp/draws");
        let mut compared = 0;
        while compared < 4 {
            let texts: Vec<_> = parent.fork(2).iter().map(draws).collect();
            let [first, second] =
                [&texts[0], &texts[1]].map(|text| text.lines().map(|line| line.split_once(' ').unwrap()));
            // Forks that get their names before they draw again show nothing.
            if let Some((first, second)) = first.zip(second).find(|(first, second)| first.0 != second.0) {
                assert_ne!(first.1, second.1);
                compared += 1;
            }
        }
        drop(parent);
        drawer.wait().unwrap();
    }
}
