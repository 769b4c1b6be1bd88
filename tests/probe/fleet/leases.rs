//! What a client has leased is removed once it has let go at every daemon.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::ask;
use crate::common::eventually;
use crate::common::fleet::{Fleet, KEY, Member};
use crate::twin::{MIB, Twin};

fn lease(member: &Member, twin: &Twin, grace: u32) -> TcpStream {
    let mut link = TcpStream::connect(member.status().url.trim_start_matches("http://")).unwrap();
    let headers = format!("X-API-KEY: {KEY}\r\nConnection: upgrade\r\nUpgrade: forkling\r\n");
    write!(link, "GET /forkling/v1/sandboxes/{}/lease?grace={grace} HTTP/1.1\r\n{headers}\r\n", twin.id)
        .unwrap();
    let status = BufReader::new(&link).lines().next().unwrap().unwrap();
    assert!(status.contains(" 101 "), "{status}");
    link
}

#[test]
fn a_cut_lease_waits_for_its_grace_and_another_at_any_daemon_keeps_the_sandbox() {
    let fleet = Fleet::new("leases");
    let [a, b] = &fleet.members(&[]);
    let [mut in_grace, here, elsewhere, witness] = [(); 4].map(|()| Twin::create(a, 128 * MIB));
    let held = [lease(a, &here, 0), lease(b, &elsewhere, 0)];
    for (twin, grace) in [(&in_grace, 300), (&here, 0), (&elsewhere, 0), (&witness, 2)] {
        drop(lease(a, twin, grace));
    }
    eventually("the last lease's end removed it", || b.inspect(&witness.id).is_err());
    assert_eq!(b.list().unwrap().len(), 3);
    drop(held);
    eventually("the others' did", || b.list().unwrap().len() == 1);
    in_grace.ping(b);

    let (status, refusal) =
        ask(a, &format!("GET /forkling/v1/sandboxes/{}/lease?grace=301", in_grace.id), "");
    assert_eq!((status, refusal["message"].as_str()), (400, Some("grace is at most 300 seconds")));
}
