//! Reads a guest's bytes in each way that the host does, within a bound on the heap.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use forkling_archive::copy;
use forkling_protocol::client;
use forkling_protocol::frame::{MAX_ELEMENTS, MAX_PAYLOAD};
use forkling_protocol::stream::DataReader;

use crate::heap::Heap;

/// serde holds a tagged message as a tree first: 32 bytes for each `0,`, and four times that for each `[`.
const HEAP_PER_ELEMENT: usize = 144;

/// The frame, and copies of its strings.
const HEAP_PER_BYTE: usize = 4;

/// Returns how many replies were understood.
pub fn receive(heap: &Heap, wire: &[u8]) -> usize {
    let tree = HEAP_PER_ELEMENT * wire.len().min(MAX_ELEMENTS);
    heap.within(MAX_PAYLOAD + (1 << 20) + tree + HEAP_PER_BYTE * wire.len().min(MAX_PAYLOAD), || {
        let copied = io::copy(&mut DataReader::new(wire, drop), &mut io::sink());
        assert!(copied.unwrap_or(0) <= wire.len() as u64);
        let mut rest = wire;
        std::iter::from_fn(|| client::receive(&mut rest, |_| {}).ok()).count()
    })
}

/// Unpacks into a scratch folder, beside which nothing may appear. Returns whether the archive was accepted.
pub fn unpack(heap: &Heap, stream: impl Read) -> bool {
    let scratch = tempfile::tempdir().unwrap();
    let accepted = heap.within(1 << 20, || copy::unpack(stream, &scratch.path().join("out"), None).is_ok());
    assert!(fs::read_dir(&scratch).unwrap().all(|entry| entry.unwrap().file_name() == "out"));
    make_removable(scratch.path());
    accepted
}

fn make_removable(path: &Path) {
    if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
        fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
        fs::read_dir(path).unwrap().for_each(|entry| make_removable(&entry.unwrap().path()));
    }
}

/// Gives each block that could be a tar header its checksum, without which no change reaches the unpacker.
pub fn sign_headers(archive: &mut [u8]) {
    for block in archive.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[148] != 0) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
}

/// A folder that holds a file, a link and a folder with a long name.
pub fn sample_archive() -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let long = format!("item/{}", "n".repeat(120));
    for (kind, name, data) in [
        (tar::EntryType::Directory, "item", ""),
        (tar::EntryType::Regular, "item/file", "text"),
        (tar::EntryType::Symlink, "item/link", ""),
        (tar::EntryType::Directory, &long, ""),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(data.len() as u64);
        header.set_link_name_literal("..").unwrap();
        builder.append_data(&mut header, name, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub const SAMPLE_REPLIES: [&str; 3] = [
    r#"{"type":"evaluated","value":"1","error":{"name":"E","value":"","traceback":""}}"#,
    r#"{"type":"started","version":1,"extra":[{"a":null},1.5]}"#,
    r#"{"type":"failed","kind":"not_found","message":"no"}"#,
];
