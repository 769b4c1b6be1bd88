//! Copies keep what `cp -r` keeps, and a hostile archive stays inside its destination.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use forkling_archive::copy::{name_of, pack, unpack};
use tar::EntryType::{self, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink};
use tempfile::tempdir;

/// Each entry is a kind, a name, and a link's target or a file's contents.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let (link, data) = if matches!(kind, Link | Symlink) { (text, "") } else { ("", text) };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6755);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|e| e.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

#[test]
fn a_folder_keeps_modes_times_links_and_long_names() {
    let scratch = tempdir().unwrap();
    let (source, copy, long) = (scratch.path().join("source"), scratch.path().join("copy"), "n".repeat(200));
    fs::create_dir_all(source.join(&long)).unwrap();
    let file = Path::new(&long).join("run");
    fs::write(source.join(&file), vec![9; 3_000_001]).unwrap();
    for path in [source.join(&file), source.join(&long)] {
        fs::set_permissions(&path, Permissions::from_mode(0o750)).unwrap();
        File::open(path).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(1_000_000)).unwrap();
    }
    symlink(&file, source.join("link")).unwrap();
    UnixListener::bind(source.join("socket")).unwrap();

    let (mut archive, mut skipped) = (Vec::new(), Vec::new());
    pack(&source, &mut archive, |path| skipped.push(path.to_owned())).unwrap();
    assert_eq!(skipped, [source.join("socket")]);
    // The second time the destination exists, so the copy goes into it.
    for root in [copy.clone(), copy.join("source")] {
        unpack(&archive[..], &copy, Some("source")).unwrap();
        assert_eq!(fs::read_link(root.join("link")).unwrap(), file);
        assert_eq!(fs::read(root.join("link")).unwrap(), vec![9; 3_000_001]);
        for path in [root.join(&file), root.join(&long)] {
            let metadata = fs::metadata(path).unwrap();
            assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (0o750, 1_000_000));
        }
    }
}

#[test]
fn a_source_ending_in_a_dot_has_no_name() {
    assert_eq!(["a/b", "a/b//", "a/.", "..", "/"].map(name_of), [Some("b"), Some("b"), None, None, None]);
}

#[test]
fn hostile_entries_never_reach_outside() {
    let scratch = tempdir().unwrap();
    let victim = scratch.path().join("victim");
    fs::write(&victim, "safe").unwrap();
    let (absolute, huge) = (victim.to_str().unwrap(), "x".repeat(5000));
    let root = (Directory, "item", "");
    let attacks: &[&[_]] = &[
        &[(Regular, "../victim", "bad")],
        &[(Regular, absolute, "bad")],
        &[(Symlink, "item", absolute)],
        &[root, (Regular, "item/../victim", "bad")],
        &[root, (Regular, absolute, "bad")],
        &[root, (Directory, "item/..", ""), (Regular, "item/../victim", "bad")],
        &[root, (Symlink, "item/up", ".."), (Regular, "item/up/victim", "bad")],
        &[root, (Symlink, "item/up", ".."), (Directory, "item/up", ""), (Regular, "item/up/victim", "bad")],
        &[root, (Link, "item/hard", absolute), (Regular, "item/hard", "bad")],
        &[root, (Char, "item/device", "")],
        &[root, (Fifo, "item/pipe", "")],
        &[root, (GNULongName, "", &huge), (Regular, "item/a", "")],
        &[],
    ];
    for attack in attacks {
        let destination = scratch.path().join("out");
        assert!(unpack(&forged(attack)[..], &destination, Some("name")).is_err(), "{attack:?}");
        let _ = fs::remove_dir_all(destination);
        assert_eq!(names(scratch.path()), ["victim"], "{attack:?}");
        assert_eq!(fs::read_to_string(&victim).unwrap(), "safe", "{attack:?}");
    }
}

#[test]
fn a_planted_link_is_replaced_and_setuid_is_dropped() {
    let scratch = tempdir().unwrap();
    let out = scratch.path().join("out");
    let archive =
        forged(&[(Directory, "item", ""), (Symlink, "item/a", "../victim"), (Regular, "item/a", "new")]);
    unpack(&archive[..], &out, None).unwrap();
    assert_eq!(names(scratch.path()), ["out"]);
    assert_eq!(fs::symlink_metadata(out.join("a")).unwrap().mode(), 0o100755);
}

#[test]
fn a_broken_copy_leaves_the_old_file_whole() {
    let scratch = tempdir().unwrap();
    let file = scratch.path().join("file");
    fs::write(&file, "old").unwrap();
    let archive = forged(&[(Regular, "item", &"new".repeat(1000))]);
    assert!(unpack(&archive[..2000], &file, Some("file")).is_err());
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    assert_eq!(names(scratch.path()), ["file"]);
}

#[test]
fn a_link_to_an_open_file_is_written_through() {
    let scratch = tempdir().unwrap();
    let (log, stdout) = (scratch.path().join("log"), scratch.path().join("stdout"));
    let open = File::create_new(&log).unwrap();
    symlink(format!("/proc/self/fd/{}", open.as_raw_fd()), &stdout).unwrap();
    for text in ["first", "last"] {
        unpack(&forged(&[(Regular, "item", text)])[..], &stdout, None).unwrap();
    }
    assert!(stdout.is_symlink());
    assert_eq!(std::io::read_to_string(open).unwrap(), "last");
}
