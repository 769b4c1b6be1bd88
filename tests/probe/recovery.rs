//! What a guest has synced, and its last recovery point, outlive every crash.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use forkling_engine::{CheckpointOptions, ResumeOptions, SandboxInfo, State};
use forkling_guest_kernel::probe::{Model, Probe};
use forkling_server::Client;
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};

use crate::common::size::{by_speed, sized};
use crate::common::{Forkling, Random, eventually, has_ended, process_status, signal};
use crate::inside::{beside_the_workers, in_emulated_host, loop_device, make_ext4, mount};
use crate::twin::{MIB, Twin};

/// The pages of memory, and of the disk, that a story uses.
const SPAN: u64 = 256;

fn reboot(client: &Client, id: &str) -> SandboxInfo {
    let mut options = ResumeOptions::default();
    options.reboot = true;
    client.resume_with(id, options).unwrap()
}

fn await_recovery_point(client: &Client, twin: &Twin, before: &str) {
    eventually("it saved itself", || client.inspect(&twin.id).unwrap().checkpoint.id != before);
}

fn check_disk(client: &Client, twin: &mut Twin, pages: u64) {
    twin.load(client, 4096, pages, 0);
    twin.check(client, 4096, pages);
}

#[test]
fn by_default_a_quiet_guest_saves_itself_and_so_does_its_fork() {
    let mut forkling = Forkling::for_probes("recovery-point");
    forkling.environment.clear();
    let client = forkling.serve(&[]);
    let mut parent = Twin::create(&client, 128 * MIB);
    let template = client.inspect(&parent.id).unwrap().checkpoint.id;
    parent.write(&client, 0, 500, 1);
    let mut child = parent.fork(&client, 1).remove(0);
    await_recovery_point(&client, &parent, &template);
    await_recovery_point(&client, &child, &template);
    assert!(client.checkpoints().unwrap().is_empty(), "a recovery point has no place in the tree");
    forkling.kill_daemon();

    let client = forkling.serve(&[]);
    for twin in [&mut parent, &mut child] {
        assert!(client.resume(&twin.id).unwrap().other_side.is_none());
        twin.ping(&client);
        twin.check(&client, 0, 500);
    }
}

#[test]
fn what_a_guest_has_synced_is_counted_as_stored_at_once() {
    let forkling = Forkling::for_probes("counted");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 1000, 1);
    // The first flush stores a base, and the second goes to its log.
    twin.save(&client, 0, 1, 0);
    twin.save(&client, 0, 1000, 1);
    let usage = client.usage().unwrap();
    let counted = usage.holders.iter().find(|usage| usage.holder.id == twin.id).unwrap();
    let log = fs::read_dir(forkling.home.path().join("disks")).unwrap().next().unwrap().unwrap();
    let log_bytes = log.metadata().unwrap().len();
    assert!(log_bytes >= 1000 * 4096);
    assert!(counted.own_bytes >= log_bytes && usage.stored_bytes >= log_bytes, "{usage:?}");
    assert!(client.collect().unwrap().stored_bytes >= log_bytes);
}

#[test]
fn after_a_crash_either_side_can_be_chosen_and_the_other_is_kept() {
    let forkling = Forkling::for_probes("two-sides");
    let client = forkling.serve(&[]);
    let mut parent = Twin::create(&client, 128 * MIB);
    parent.write(&client, 0, 2000, 1);
    parent.save(&client, 0, 10, 0);
    client.pause(&parent.id).unwrap();
    let memory = parent.clone();
    // The first and the large flush store a base, and the others go to its log.
    for (first, count, on_disk) in [(10, 5, 5), (0, 2000, 20), (7, 3, 0)] {
        parent.save(&client, first, count, on_disk);
    }
    let child = parent.fork(&client, 1).remove(0);
    parent.save(&client, 100, 30, 1);
    forkling.kill_daemon();

    let client = forkling.serve(&[]);
    let told = forkling.run(&["resume", &parent.id]).stderr;
    assert!(told.contains("went back") && told.contains("its disk had newer writes"), "{told}");
    check_disk(&client, &mut memory.clone(), 2100);
    let kept = client.checkpoints().unwrap().remove(0).name.unwrap();
    assert!(told.contains(&format!("forkling rollback {} {kept}", parent.id)), "{told}");
    forkling.ok(&["rollback", &parent.id, &kept]);
    check_disk(&client, &mut Twin { model: parent.model.rebooted(), ..parent }, 2100);

    // The child has what its parent had synced at the fork, and nothing later.
    let kept = reboot(&client, &child.id).other_side.unwrap();
    check_disk(&client, &mut Twin { model: child.model.rebooted(), ..child }, 2100);
    let mut copy = Twin { id: kept.id, ..memory }.fork(&client, 1).remove(0);
    copy.ping(&client);
    copy.check(&client, 0, 2000);

    client.collect().unwrap();
    assert_eq!(fs::read_dir(forkling.home.path().join("disks")).unwrap().count(), 0);
}

/// One sandbox's life, and every state that it may come back with.
struct Story {
    twin: Twin,
    /// Its states from the last acknowledged durable one on.
    states: Vec<Model>,
    /// What it will be if the command under way is carried out.
    in_doubt: Option<Model>,
    /// The sandbox that it was forked from, until that is known to be removed.
    parent: Option<String>,
    /// How often it came back with a newer disk, and from a recovery point.
    tally: [usize; 2],
}

impl Story {
    fn begin(client: &Client) -> Self {
        let twin = Twin::create(client, 128 * MIB);
        client.pause(&twin.id).unwrap();
        Self { states: vec![twin.model.clone()], twin, in_doubt: None, parent: None, tally: [0; 2] }
    }

    fn step(&mut self, client: &Client, random: &mut Random, quiet: Duration) -> Result<(), Box<dyn Error>> {
        let (first, count, other) = (random.below(SPAN - 32), 1 + random.below(32), random.below(SPAN - 32));
        let (id, mut next) = (self.twin.id.clone(), self.twin.model.clone());
        match random.below(16) {
            0..4 => {
                next.write(first, count, other);
                self.in_doubt = Some(next.clone());
                Probe::new(client.console(&id)?).write(first, count, other)?;
            }
            4..10 => {
                next.save(first, count, other);
                self.in_doubt = Some(next.clone());
                Probe::new(client.console(&id)?).save(first, count, other)?;
            }
            10..12 => thread::sleep(quiet),
            12 => {
                client.pause(&id)?;
                self.states.clear();
            }
            13 => drop(client.checkpoint(&id, &CheckpointOptions::default())?),
            14 => {
                self.twin.id = client.fork(&id, 1)?.remove(0).id.to_string();
                self.parent = Some(id.clone());
                client.remove(&id)?;
                self.parent = None;
            }
            _ => _ = client.collect()?,
        }
        self.in_doubt = None;
        self.states.push(next.clone());
        self.twin.model = next;
        Ok(())
    }

    /// Takes steps until one fails or `crash` has returned.
    fn live_until(&mut self, client: &Client, seed: u64, quiet: Duration, crash: impl FnOnce() + Send) {
        let (has_crashed, mut random) = (AtomicBool::new(false), Random(seed));
        thread::scope(|scope| {
            scope.spawn(|| {
                crash();
                has_crashed.store(true, Ordering::Relaxed);
            });
            while !has_crashed.load(Ordering::Relaxed) {
                if self.step(client, &mut random, quiet).is_err() {
                    break;
                }
            }
        });
    }

    /// Asserts that the guest is wholly in one of `states`, and returns which.
    fn find_memory(client: &Client, twin: &mut Twin, states: &[Model]) -> usize {
        let count = twin.probe(client).ping().unwrap();
        let place = states
            .iter()
            .rposition(|state| state.clone().ping() == count)
            .expect("it is in a state that it had");
        twin.model = states[place].clone();
        twin.model.ping();
        twin.check(client, 0, SPAN);
        check_disk(client, twin, SPAN);
        place
    }

    /// Asserts that the guest's disk is one of `states`', and takes that for a guest that has just booted.
    fn find_disk(client: &Client, twin: &mut Twin, states: &[Model]) {
        twin.probe(client).load(4096, SPAN, 0).unwrap();
        let sum = twin.probe(client).checksum(4096, SPAN).unwrap();
        let is_it = |state: &Model| {
            let mut model = state.rebooted();
            model.load(4096, SPAN, 0);
            (model.checksum(4096, SPAN) == sum).then_some(model)
        };
        twin.model = states.iter().find_map(is_it).expect("the disk has every write that was acknowledged");
    }

    fn audit(&mut self, client: &Client, by_reboot: bool) {
        let listed = client.list().unwrap();
        // A power cut may take back a fork whose parent is still there.
        let mut ids = [Some(self.twin.id.clone()), self.parent.take()].into_iter().flatten();
        self.twin.id =
            ids.find(|id| listed.iter().any(|info| info.id.as_str() == id)).expect("the sandbox is there");
        for other in listed.iter().filter(|info| info.id.as_str() != self.twin.id) {
            client.remove(other.id.as_str()).unwrap();
        }
        let newest = Vec::from_iter([self.twin.model.clone()].into_iter().chain(self.in_doubt.clone()));
        self.states.extend(self.in_doubt.take());
        let fork_of = |id: &str| Twin { id: id.into(), ..self.twin.clone() }.fork(client, 1).remove(0);

        let mut twin = self.twin.clone();
        if client.inspect(&twin.id).unwrap().state != State::Interrupted {
            Self::find_memory(client, &mut twin, &newest);
        } else if by_reboot {
            let mut memory = fork_of(&reboot(client, &twin.id).other_side.expect("its memory is kept").id);
            Self::find_memory(client, &mut memory, &self.states);
            Self::find_disk(client, &mut twin, &newest);
            client.remove(&memory.id).unwrap();
        } else {
            let other_side = client.resume(&twin.id).unwrap().other_side;
            let place = Self::find_memory(client, &mut twin, &self.states);
            self.tally[0] += usize::from(other_side.is_some());
            self.tally[1] += usize::from(self.states[place].clone().ping() != self.states[0].clone().ping());
            let mut disk = fork_of(other_side.as_ref().map_or(&twin.id, |kept| &kept.id));
            Self::find_disk(client, &mut disk, &newest);
            client.remove(&disk.id).unwrap();
        }
        client.pause(&twin.id).unwrap();
        client.checkpoints().unwrap().iter().for_each(|kept| client.remove(&kept.id).unwrap());
        assert_eq!(client.verify().unwrap().damaged.len(), 0);
        self.states = vec![twin.model.clone()];
        self.twin = twin;
    }
}

#[test]
fn kills_at_random_moments_keep_every_synced_write_and_a_whole_recovery_point() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("recovery-kills");
        let (kills, quiet_ms) = by_speed((sized(2000, 40), 20), (12, 400));
        let (delay, quiet) = (format!("--recovery-delay={quiet_ms}ms"), Duration::from_millis(3 * quiet_ms));
        let mut client = forkling.serve(&[&delay]);
        let (mut story, mut random) = (Story::begin(&client), Random(12));
        for _ in 0..kills {
            let (wait, is_daemon) =
                (Duration::from_micros(random.below(12_000 * quiet_ms)), random.below(2) == 0);
            let mut victims = Vec::new();
            story.live_until(&client, random.next(), quiet, || {
                thread::sleep(wait);
                victims = forkling.children();
                let targets = if is_daemon { vec![client.status().pid] } else { victims.clone() };
                // A worker may have just ended.
                targets.iter().for_each(|pid| {
                    _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL)
                });
            });
            eventually("no process was left over", || victims.iter().all(has_ended));
            if is_daemon {
                forkling.kill_daemon();
                client = forkling.serve(&[&delay]);
            }
            story.audit(&client, random.below(3) == 0);
        }
        assert!(story.tally.iter().all(|count| *count >= kills / 20), "{:?} of {kills}", story.tally);
    });
}

/// The home is on a loop device. A copy of that, taken while nothing writes to it, is what a power cut would leave.
#[test]
#[ignore = "slow"]
fn power_cuts_at_random_moments_do_the_same() {
    in_emulated_host(
        |files| make_ext4(&files.join("disk"), "32M", "has_journal"),
        |files| {
            fs::write("/proc/sys/vm/dirty_writeback_centisecs", "0").unwrap();
            let attach = |cut: usize| {
                mount(
                    &loop_device(&format!("/tmp/{cut}.disk")),
                    "/disk",
                    "ext4",
                    MountFlags::empty(),
                    "commit=900",
                );
            };
            fs::write("/tmp/0.disk", fs::read(files.join("disk")).unwrap()).unwrap();
            attach(0);
            let forkling = Forkling::at("/disk/home");
            let mut client = forkling.serve(&["--recovery-delay=300ms"]);
            let (mut story, mut random) = (Story::begin(&client), Random(5));
            for cut in 0..sized(40, 3) {
                let (wait, daemon) = (Duration::from_millis(random.below(3000)), client.status().pid);
                story.live_until(&client, random.next(), Duration::from_millis(900), || {
                    thread::sleep(wait);
                    signal(daemon, Signal::STOP);
                    eventually("every thread stood still", || {
                        let mut threads = fs::read_dir(format!("/proc/{daemon}/task")).unwrap().flatten();
                        threads.all(|id| {
                            process_status(id.file_name().display(), "State").is_none_or(|state| state == "T")
                        })
                    });
                    fs::write("/disk/unsynced", "lost").unwrap();
                    fs::copy(format!("/tmp/{cut}.disk"), format!("/tmp/{}.disk", cut + 1)).unwrap();
                    forkling.kill_daemon();
                });
                eventually("the old disk was let go", || unmount("/disk", UnmountFlags::empty()).is_ok());
                fs::File::create(format!("/tmp/{cut}.disk")).unwrap();
                attach(cut + 1);
                assert!(!fs::exists("/disk/unsynced").unwrap());
                client = forkling.serve(&["--recovery-delay=300ms"]);
                story.audit(&client, random.below(3) == 0);
            }
        },
    );
}

mod long {
    use super::*;

    #[test]
    fn a_guest_that_never_goes_quiet_saves_itself_too() {
        let mut forkling = Forkling::for_probes("busy-recovery");
        forkling.environment.clear();
        let client = forkling.serve(&[]);
        let mut twin = Twin::create(&client, 128 * MIB);
        let template = client.inspect(&twin.id).unwrap().checkpoint.id;
        twin.write(&client, 0, 5000, 1);
        let (mut probe, sum) = (twin.probe(&client), twin.model.checksum(0, 5000));
        while client.inspect(&twin.id).unwrap().checkpoint.id == template {
            assert_eq!(probe.checksum(0, 5000).unwrap(), sum);
        }
        let stored = client.stats().unwrap().remove(0).stored_bytes;
        assert!(stored > 5000 * 4096, "{stored}");
    }
}
