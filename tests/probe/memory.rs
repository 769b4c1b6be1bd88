//! Every sandbox has exactly its own memory, fetched lazily and shared while clean.

use forkling_guest_kernel::probe::Touch;

use crate::common::size::by_speed;
use crate::common::{Forkling, eventually};
use crate::twin::{MIB, Twin};

#[test]
fn a_resume_answers_having_fetched_under_a_tenth_of_the_stored_pages() {
    let forkling = Forkling::for_probes("lazy");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 256 * MIB);
    let pages = by_speed(32_768, 6000);
    twin.fill(&client, 0, pages);

    let client = forkling.restart(&[]);
    twin.touch(&client, Touch { seed: 1, span: pages, start: 0, reads: 100, writes: 10 });
    let worker = twin.worker(&client);
    assert!(worker.stored_pages >= pages && worker.fetched_pages >= 100, "{worker:?}");
    assert!(worker.fetched_pages * 10 < worker.stored_pages, "{worker:?}");
    twin.check(&client, 0, pages);
}

#[test]
fn siblings_share_clean_pages_and_own_only_what_they_write() {
    let filled = by_speed(8192, 5000);
    let forkling = Forkling::for_probes("sharing");
    let client = forkling.serve(&[]);
    let mut parent = Twin::create(&client, 128 * MIB);
    parent.fill(&client, 0, filled);
    let read_all_and_write_some = |twin: &mut Twin, client: &_| {
        twin.check(client, 0, filled);
        twin.write(client, 0, 100, 7);
        let worker = twin.worker(client);
        // Beyond those 100: the probe's own state, and pages that KVM faulted in for writing to serve a read.
        assert!((100..filled / 16).contains(&worker.private_pages), "{worker:?}");
        worker.fetched_pages
    };

    // Straight from a running parent, which hands its pages over too.
    for child in &mut parent.fork(&client, 3) {
        assert_eq!(read_all_and_write_some(child, &client), 0);
    }
    assert!(parent.worker(&client).private_pages < 32);

    // From disk: the first sibling fetches the pages, and the others find them there. A standby would fetch some too.
    let client = forkling.restart(&["--warm-cache", "0B"]);
    let fetched = parent
        .fork(&client, 3)
        .iter_mut()
        .map(|child| read_all_and_write_some(child, &client))
        .collect::<Vec<_>>();
    assert!(fetched[0] > filled - 64 && fetched[1] + fetched[2] < 64, "{fetched:?}");
}

#[test]
fn memory_on_both_sides_of_the_hole_below_4_gib_comes_back() {
    let forkling = Forkling::for_probes("large");
    let client = forkling.serve(&[]);
    let mut twins = Vec::new();
    for memory in [5 << 30, 64 << 30] {
        let mut twin = Twin::create(&client, memory);
        let places = [0, (3072 - 32) * 256 - 100, (4096 - 32) * 256 - 100, twin.pages - 200];
        places.iter().for_each(|first| twin.write(&client, *first, 200, *first));
        twins.push((twin.fork(&client, 1).remove(0), places));
    }
    let client = forkling.restart(&[]);
    for (mut twin, places) in twins {
        places.iter().for_each(|first| twin.check(&client, *first, 200));
    }
}

#[test]
fn zeros_written_over_data_stay_zeros_and_take_no_room() {
    let forkling = Forkling::for_probes("zeros");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.write(&client, 0, 2000, 1);
    client.pause(&twin.id).unwrap();
    twin.zero(&client, 100, 1500);
    let before = twin.worker(&client).stored_pages;
    twin.fork(&client, 1)[0].check(&client, 0, 2000);

    let client = forkling.restart(&[]);
    twin.check(&client, 0, 2000);
    assert_eq!(twin.worker(&client).stored_pages, before - 1500);
}

#[test]
fn a_value_held_only_in_a_vector_register_comes_back() {
    let forkling = Forkling::for_probes("vector");
    let client = forkling.serve(&[]);
    let parent = Twin::create(&client, 128 * MIB);
    let value = 0x0123_4567_89ab_cdef_fedc_ba98_7654_3210;
    parent.probe(&client).set_vector(value).unwrap();
    let child = parent.fork(&client, 1).remove(0);
    parent.probe(&client).set_vector(!value).unwrap();

    let client = forkling.restart(&[]);
    assert_eq!([&child, &parent].map(|twin| twin.probe(&client).vector().unwrap()), [value, !value]);
}

#[test]
fn a_second_cold_resume_finds_its_working_set_stored_together() {
    let forkling = Forkling::for_probes("working-set");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 256 * MIB);
    twin.fill(&client, 0, 32_768);
    let scattered = Touch { seed: 1, span: 32_768, start: 0, reads: 500, writes: 0 };
    let cold_resume = |twin: &mut Twin| {
        let client = forkling.restart(&[]);
        twin.touch(&client, scattered);
        let worker = twin.worker(&client);
        client.pause(&twin.id).unwrap();
        worker
    };
    assert!(cold_resume(&mut twin).faults >= 450);
    // However much of it had been stored in the background, the daemon stores the rest as it stops.
    let second = cold_resume(&mut twin);
    assert!(second.faults < 100 && second.fetched_pages < 1000, "one fault for each window: {second:?}");

    // It is only a copy, so damage to it costs time and nothing else.
    forkling.ok(&["stop"]);
    let working_sets = forkling.stored().into_iter().filter(|file| file.ends_with(".hot"));
    let paths = working_sets.map(|file| forkling.home.store().join(file));
    let path = paths.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(path, bytes).unwrap();
    assert!(cold_resume(&mut twin).faults > second.faults);
}

#[test]
fn layers_are_compressed_after_the_pause_even_by_the_next_daemon() {
    let forkling = Forkling::for_probes("compression");
    let client = forkling.serve(&[]);
    let mut twin = Twin::create(&client, 128 * MIB);
    twin.fill(&client, 0, 8192);
    let client = forkling.restart(&[]);
    let size =
        |file: &String| forkling.home.store().join(file).metadata().map_or(u64::MAX, |file| file.len());
    eventually("the 32 MiB took up under 16", || forkling.stored().iter().all(|file| size(file) < 16 * MIB));
    twin.check(&client, 0, 8192);
}
