//! A guest's operations, well-meant and not, on real folders.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::Arc;

use forkling_protocol::volume::{Answer, NewNode, Node, Operation, Owner, Place, ROOT_ID, Update};
use forkling_volume::{Errno, Files, Folder, Permissions, Session};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

const OWNER: Owner = Owner { uid: 7, gid: 8 };
const BLOCK: u64 = 4096;

fn node(path: &str, id: u64) -> Node {
    Node { path: path.as_bytes().to_vec().into(), id }
}

fn top(name: &str) -> Place {
    Place { folder: node("", ROOT_ID), name: name.as_bytes().to_vec().into() }
}

fn volume(scratch: &TempDir, limit: u64) -> Arc<Folder> {
    Folder::volume(&scratch.path().join("volume"), limit).unwrap().into()
}

fn session(folder: &Arc<Folder>, holder: &str) -> Session {
    Session::new(folder.clone(), holder.into(), false)
}

fn make(session: &mut Session, name: &str, kind: NewNode) -> Result<Node, Errno> {
    match session.perform(Operation::Create { place: top(name), kind, mode: 0o4640, owner: OWNER })? {
        Answer::Attributes(attributes) => Ok(node(name, attributes.id)),
        other => panic!("{other:?}"),
    }
}

fn append(session: &mut Session, node: &Node, data: &[u8]) -> Result<Answer, Errno> {
    session.perform(Operation::Write { node: node.clone(), offset: None, data: data.to_vec().into() })
}

fn read(session: &mut Session, node: &Node) -> Result<Vec<u8>, Errno> {
    match session.perform(Operation::Read { node: node.clone(), offset: 0, len: 100 })? {
        Answer::Data(data) => Ok(data.into_vec()),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_new_session_finds_open_files_that_were_moved_or_deleted() {
    let scratch = TempDir::new().unwrap();
    let folder = volume(&scratch, 1 << 20);
    let mut first = session(&folder, "parent");
    let [moved, deleted, replaced] = ["a", "b", "c"].map(|name| {
        let file = make(&mut first, name, NewNode::File).unwrap();
        append(&mut first, &file, name.as_bytes()).unwrap();
        file
    });
    first.perform(Operation::Remove { place: top("b"), is_folder: false, open: vec![deleted.id] }).unwrap();
    drop(first);
    let rename = Operation::Rename { from: top("a"), to: top("c"), flags: 0, open: Vec::new() };
    session(&folder, "other").perform(rename).unwrap();

    let folder = volume(&scratch, 1 << 20);
    folder.unlinked().unwrap().share("parent", "child").unwrap();
    let [mut parent, mut child] = ["parent", "child"].map(|holder| session(&folder, holder));
    assert_eq!(read(&mut parent, &moved).unwrap(), b"a");
    assert_eq!(read(&mut parent, &replaced), Err(Errno::STALE));
    assert_eq!(read(&mut parent, &deleted).unwrap(), b"b");
    parent.perform(Operation::Close(deleted.id)).unwrap();
    assert_eq!(read(&mut child, &deleted).unwrap(), b"b");
    drop(child);
    folder.unlinked().unwrap().forget_all_but(|_| false).unwrap();
    assert_eq!(folder.used().unwrap(), 2 * BLOCK);
}

#[test]
fn a_deleted_file_counts_until_it_is_closed_whoever_has_it_and_whatever_is_being_copied() {
    let scratch = TempDir::new().unwrap();
    let folder = volume(&scratch, 1 << 20);
    let [mut reader, mut other] = ["reader", "other"].map(|holder| session(&folder, holder));
    let [foreign, own] = ["foreign", "own"].map(|name| make(&mut reader, name, NewNode::File).unwrap());
    [&foreign, &own].iter().for_each(|file| _ = append(&mut reader, file, b"x").unwrap());
    other.perform(Operation::Remove { place: top("foreign"), is_folder: false, open: vec![] }).unwrap();
    assert_eq!(folder.used().unwrap(), 3 * BLOCK);
    reader.perform(Operation::Close(foreign.id)).unwrap();
    assert_eq!(folder.used().unwrap(), 2 * BLOCK);

    reader.perform(Operation::Remove { place: top("own"), is_folder: false, open: vec![own.id] }).unwrap();
    let unlinked = folder.unlinked().unwrap();
    let hold = unlinked.hold();
    reader.perform(Operation::Close(own.id)).unwrap();
    assert_eq!(unlinked.ids("reader").unwrap(), [own.id]);
    drop(hold);
    assert!(unlinked.ids("reader").unwrap().is_empty());
}

#[test]
fn owners_and_modes_are_kept_and_give_no_rights_on_the_host() {
    let scratch = TempDir::new().unwrap();
    let folder = volume(&scratch, 1 << 20);
    make(&mut session(&folder, "a"), "file", NewNode::File).unwrap();
    let attributes = Files(folder).describe("/file").unwrap().attributes;
    assert_eq!((attributes.owner, attributes.mode), (Some(OWNER), 0o104_640));
    let host = Arc::new(Folder::of_host(scratch.path(), "".as_ref()).unwrap());
    make(&mut session(&host, "a"), "file", NewNode::File).unwrap();
    for path in ["volume/files/file", "file"] {
        assert_eq!(fs::metadata(scratch.path().join(path)).unwrap().mode(), 0o100_640);
    }
}

#[test]
fn a_full_volume_refuses_and_takes_more_once_something_has_gone() {
    let scratch = TempDir::new().unwrap();
    let folder = volume(&scratch, 4 * BLOCK);
    let mut session = session(&folder, "a");
    let file = make(&mut session, "file", NewNode::File).unwrap();
    append(&mut session, &file, &[1; 3 * 4096]).unwrap();
    assert_eq!(append(&mut session, &file, b"x"), Err(Errno::NOSPC));
    assert_eq!(make(&mut session, "more", NewNode::Folder), Err(Errno::NOSPC));
    let resize = |size| Operation::Update {
        node: file.clone(),
        is_open: true,
        update: Update { size: Some(size), ..Update::default() },
    };
    assert_eq!(session.perform(resize(u64::MAX)), Err(Errno::NOSPC));
    session.perform(resize(0)).unwrap();
    let mut upload = Files(folder.clone()).write("large", Permissions::default(), false).unwrap();
    assert!(upload.write_all(&[1; 2 * 4096]).is_err());
    drop(upload);
    assert_eq!(folder.used().unwrap(), BLOCK);
}

#[test]
fn a_host_folder_is_not_opened_through_a_link_that_leaves_what_is_allowed() {
    let scratch = TempDir::new().unwrap();
    let allowed = scratch.path().join("allowed");
    fs::create_dir_all(allowed.join("inner")).unwrap();
    symlink("..", allowed.join("out")).unwrap();
    symlink("inner", allowed.join("in")).unwrap();
    let opens = |path: &str| Folder::of_host(&allowed, path.as_ref()).is_ok();
    assert_eq!(["in", "out", "..", "inner/../..", "/"].map(opens), [true, false, false, false, false]);
}

const NAMES: [&str; 9] = ["a", "b", "a/b", "..", "../..", "../secret", "out", "out/secret", "/"];

/// Each path comes with the true id of what it leads to, which is the most that a guest can know.
fn operation(kind: u8, [first, second]: [&str; 2], size: u16, id_of: &dyn Fn(&str) -> u64) -> Operation {
    let at = |path: &str| node(path, id_of(path));
    let within = Place { folder: at(first), name: second.as_bytes().to_vec().into() };
    let create = |place, kind| Operation::Create { place, kind, mode: 0o777, owner: OWNER };
    let update = Update { size: Some(size.into()), mode: Some(0), times: [Some((1, 0)); 2], owner: None };
    match kind {
        0 => create(top(first), NewNode::File),
        1 => create(top(first), NewNode::Folder),
        2 => create(within, NewNode::File),
        3 => create(top(first), NewNode::Link(second.as_bytes().to_vec().into())),
        4 => Operation::Link { node: at(first), place: top(second) },
        5 => Operation::Remove {
            place: top(first),
            is_folder: size.is_multiple_of(2),
            open: vec![id_of(second)],
        },
        6 => Operation::Rename { from: top(first), to: top(second), flags: 0, open: vec![id_of(second)] },
        7 => Operation::Rename { from: within, to: top("b"), flags: u32::from(size % 3), open: Vec::new() },
        8 => {
            Operation::Write { node: at(first), offset: Some(size.into()), data: b"written".to_vec().into() }
        }
        9 => Operation::Update { node: at(first), is_open: false, update },
        10 => Operation::Update { node: at(first), is_open: false, update: Update { size: None, ..update } },
        11 => Operation::Read { node: at(first), offset: 0, len: 100 },
        12 => Operation::List { node: at(first), after: Vec::new().into() },
        _ => Operation::Close(id_of(first)),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_operations_leave_the_folder_or_upset_its_count(
        steps in prop::collection::vec((0..14_u8, [prop::sample::select(&NAMES[..]), prop::sample::select(&NAMES[..])], 0..20_000_u16), 1..60),
        read_only in prop::bool::weighted(0.1),
    ) {
        let scratch = TempDir::new().unwrap();
        let folder = volume(&scratch, 12 * BLOCK);
        let [files, secret] = ["volume/files", "volume/secret"].map(|path| scratch.path().join(path));
        fs::write(&secret, "").unwrap();
        symlink("..", files.join("out")).unwrap();
        let before = fs::metadata(&secret).unwrap();
        let whole = Arc::new(Folder::of_host(scratch.path(), "".as_ref()).unwrap());
        let id_of = |path: &str| {
            let inside = Files(folder.clone()).describe(path).ok().filter(|_| !path.contains(".."));
            let outside = || Files(whole.clone()).describe(&format!("volume/files/{}", path.replace("out", ".."))).ok();
            inside.or_else(outside).map_or(0, |found| found.attributes.id)
        };
        let mut session = Session::new(folder.clone(), "guest".into(), read_only);
        for (kind, names, size) in steps {
            let operation = operation(kind, names, size, &id_of);
            let answer = session.perform(operation.clone());
            if let Ok(Answer::Entries(entries)) = &answer {
                prop_assert!(entries.iter().all(|(name, ..)| name != b"files"), "{operation:?}");
            }
            prop_assert!(answer.is_err() || kind != 11 || !names[0].contains("secret"), "{operation:?}");
        }
        let after = fs::metadata(&secret).unwrap();
        prop_assert_eq!((after.ctime_nsec(), after.nlink(), after.len()), (before.ctime_nsec(), 1, 0));
        prop_assert_eq!(fs::read_dir(scratch.path().join("volume")).unwrap().count(), 3);
        prop_assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
        prop_assert!(!read_only || fs::read_dir(&files).unwrap().count() == 1);
        drop(session);
        prop_assert_eq!(folder.used().unwrap(), volume(&scratch, 0).used().unwrap());
    }
}
