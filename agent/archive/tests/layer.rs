//! Layers and selections, unpacked into a temporary folder that stands for a guest's root.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use forkling_archive::layer::{Item, Kind, Overrides, Reader, apply, gather, place};
use forkling_protocol::Choice;
use rustix::process::{getegid, geteuid};
use tempfile::TempDir;

fn own_ids() -> (u32, u32) {
    (geteuid().as_raw(), getegid().as_raw())
}

/// `folder/`, `link->target`, `hard=>target`, or a file that holds its own name.
fn item(spec: &str) -> Item {
    let (path, kind) = match (spec.split_once("->"), spec.split_once("=>")) {
        (Some((path, target)), _) => (path, Kind::Symlink(target.into())),
        (_, Some((path, target))) => (path, Kind::HardLink(target.into())),
        _ if spec.ends_with('/') => (spec, Kind::Folder),
        _ => (spec, Kind::File { bytes: spec.len() as u64 }),
    };
    Item { owner: own_ids(), ..Item::new(path, kind) }
}

fn tar_of(items: impl IntoIterator<Item = Item>) -> io::Cursor<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for item in items {
        item.write(&mut tar, item.path.as_os_str().as_encoded_bytes()).unwrap();
    }
    io::Cursor::new(tar.into_inner().unwrap())
}

fn tar(specs: &str) -> io::Cursor<Vec<u8>> {
    tar_of(specs.split(' ').map(item))
}

fn root_of(layers: &[&str]) -> TempDir {
    let root = TempDir::new().unwrap();
    layers.iter().for_each(|layer| apply(root.path(), tar(layer)).unwrap());
    root
}

/// Everything but folders that hold something.
fn listing(root: &TempDir) -> String {
    let script =
        r"find . -type l -printf '%P->%l\n' -o -type d -empty -printf '%P/\n' -o -type f -printf '%P\n'";
    let output = Command::new("sh").args(["-c", script]).current_dir(root).output().unwrap();
    let mut lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    lines.sort_unstable();
    lines.join(" ")
}

fn choice(source: &str) -> Choice {
    Choice { sources: vec![source.into()], ..Choice::default() }
}

#[test]
fn whiteouts_hide_only_what_lower_layers_have() {
    let lower = "gone/deep/a keep same o/old o/sub/old";
    let upper = ".wh.gone .wh.never same .wh.same o/sub/new o/.wh..wh..opq o/late .wh..wh.plnk/1";
    assert_eq!(listing(&root_of(&[lower, upper])), "keep o/late o/sub/new same");
}

#[test]
fn kinds_replace_each_other_and_parents_follow_links() {
    let lower = "was-folder/x was-file usr/lib/ lib->usr/lib bin->/usr/bin was-link->usr target over->target";
    let root = root_of(&[lower, "was-folder was-file/ lib/a bin/b was-link/ over"]);
    let expected =
        "bin->/usr/bin lib->usr/lib over target usr/bin/b usr/lib/a was-file/ was-folder was-link/";
    assert_eq!(listing(&root), expected);
    assert_eq!(fs::read_to_string(root.path().join("target")).unwrap(), "target");
}

#[test]
fn everything_about_a_file_survives_a_layer_and_a_copy_between_stages() {
    let long = "long/".repeat(40) + "name";
    let mut program = Item { mode: 0o6751, modified: (1_000_000, 5), ..item("d/program") };
    program.xattrs.insert("user.note".into(), b"a\nb\0".into());
    let mut special = Item { kind: Kind::Pipe, ..item("d/special") };
    // Only root can give files away, or make devices and capabilities. These have a newline byte.
    if geteuid().is_root() {
        program.owner = (3_000_000, 42);
        program.xattrs.insert("security.capability".into(), [&[1, 0, 0, 2, 0x0a][..], &[0; 15]].concat());
        special.kind = Kind::Device { block: false, major: 1, minor: 3 };
    }
    let folder = Item { mode: 0o1777, modified: (77, 0), ..item("d/") };
    let others = ["d/twin=>d/program", &format!("d/{long}"), &format!("d/link->{long}")].map(item);
    let (first, second, mut selection) = (root_of(&[]), root_of(&[]), Vec::new());
    apply(first.path(), tar_of([folder, program.clone(), special].into_iter().chain(others))).unwrap();
    gather(first.path(), &choice("/d"), &mut selection).unwrap();
    place(second.path(), "/d", Overrides::default(), &selection[..]).unwrap();

    for root in [first, second] {
        let about = |name: &str| fs::metadata(root.path().join("d").join(name)).unwrap();
        let file = about("program");
        assert_eq!((file.mode(), (file.uid(), file.gid())), (0o106_751, program.owner));
        assert_eq!((file.mtime(), file.mtime_nsec(), file.ino()), (1_000_000, 5, about("twin").ino()));
        assert_eq!((about("").mode(), about("").mtime()), (0o41_777, 77));
        assert_eq!(about("link").ino(), about(&long).ino());
        assert!(about("special").file_type().is_fifo() || about("special").rdev() == 0x103);
        for (name, value) in &program.xattrs {
            let mut found = [0; 64];
            let length = rustix::fs::getxattr(root.path().join("d/program"), name, &mut found).unwrap();
            assert_eq!(&found[..length], value);
        }
    }
}

#[test]
fn the_formats_of_gnu_tar_are_read() {
    let name = "long/".repeat(30) + "name";
    let source = root_of(&[&format!("{name} link->name empty/")]);
    for format in ["gnu", "pax", "ustar"] {
        let output = Command::new("tar").args(["-c", "--format", format, "."]).current_dir(&source).output();
        let root = root_of(&[]);
        apply(root.path(), &output.unwrap().stdout[..]).unwrap();
        assert_eq!(listing(&root), listing(&source));
    }
}

#[test]
fn no_archive_reaches_outside_the_root() {
    let around = root_of(&["outside/precious"]);
    let (root, outside) = (around.path().join("root"), around.path().join("outside"));
    let state = || {
        let states = [outside.join("precious"), outside.clone()].map(|path| fs::metadata(path).unwrap());
        (
            fs::read_dir(&around).unwrap().count(),
            states.map(|it| (it.ctime(), it.ctime_nsec(), it.mtime(), it.nlink())),
        )
    };
    fs::create_dir(&root).unwrap();
    let before = state();
    for (specs, refusal) in [
        ("../outside/new", "climbs out"),
        ("a=>../outside/precious", "climbs out"),
        ("a=>OUT/precious", "cannot link"),
        ("l->OUT a=>l/precious", "cannot link"),
        (".wh...", "names no file"),
        ("a->b b->a a/x", "loop"),
        ("./->OUT", "must be a folder"),
        ("OUT/new", ""),
        ("l->OUT l/new l/.wh.precious l/.wh..wh..opq", ""),
        ("l->../outside l/precious up->.. up/new", ""),
        ("l->OUT/precious h=>l h l", ""),
        ("d/ d/outside/ d/x d->.. d/y", ""),
    ] {
        let specs = specs.replace("OUT", outside.to_str().unwrap());
        let error = apply(&root, tar(&specs)).err().map(|error| error.to_string()).unwrap_or_default();
        assert!(error.contains(refusal) && error.is_empty() == refusal.is_empty(), "{specs}: {error}");
        let _ = place(&root, "l/", Overrides::default(), tar(&specs));
        assert_eq!(state(), before, "{specs}");
        fs::remove_dir_all(&root).and_then(|()| fs::create_dir(&root)).unwrap();
    }
    apply(&root, tar("l->../outside")).unwrap();
    assert!(gather(&root, &choice("l/precious"), io::sink()).is_err());
}

#[test]
fn a_broken_archive_is_an_error() {
    let whole = tar("file").into_inner();
    let mut huge_name = tar::Header::new_gnu();
    huge_name.set_entry_type(tar::EntryType::GNULongName);
    huge_name.set_size(1 << 40);
    huge_name.set_cksum();
    for (bytes, reason) in
        [(&whole[..514], "cut short"), (&whole[2..], "damaged"), (huge_name.as_bytes(), "1 MiB")]
    {
        assert!(apply(root_of(&[]).path(), bytes).unwrap_err().to_string().contains(reason), "{reason}");
    }
}

#[test]
fn a_selection_lands_by_the_rules_of_copy() {
    for (selection, destination, expected) in [
        ("f", "/new/name", "dir/old link->dir new/name"),
        ("f", "/new/", "dir/old link->dir new/f"),
        ("f", "/new/.", "dir/old link->dir new/f"),
        ("f", "/link", "dir/f dir/old link->dir"),
        ("./ f .wh.dir", "/new", "dir/old link->dir new/.wh.dir new/f"),
        ("./ link/ link/f", "/", "dir/f dir/old link->dir"),
        ("./ dir", "/", "/dir: a file cannot be copied over this folder"),
        ("./ f", "/dir/old", "/dir/old: a folder cannot be copied over this file"),
    ] {
        let root = root_of(&["dir/old link->dir"]);
        let placed = place(root.path(), destination, Overrides::default(), tar(selection));
        assert_eq!(placed.map_or_else(|error| error.to_string(), |()| listing(&root)), expected);
    }

    let root = root_of(&["old/"]);
    let foreign = ["./", "f"].map(|spec| Item { owner: (9, 9), ..item(spec) });
    place(
        root.path(),
        "old",
        Overrides { owner: Some(own_ids()), mode: "700".parse().ok() },
        tar_of(foreign),
    )
    .unwrap();
    let about = |name| fs::metadata(root.path().join(name)).map(|it| (it.mode() & 0o777, it.uid())).unwrap();
    assert_eq!([about("old"), about("old/f")], [(0o755, own_ids().0), (0o700, own_ids().0)]);
}

#[test]
fn gathering_follows_wildcards_and_named_links() {
    let (root, mut selection) =
        (root_of(&["usr/bin/a1 usr/bin/a2->/usr/bin/b usr/bin/b bin->usr/bin"]), Vec::new());
    gather(root.path(), &choice("/bin/a*"), &mut selection).unwrap();
    let mut reader = Reader::new(&selection[..]);
    for (name, contents) in [("", ""), ("a1", "usr/bin/a1"), ("a2", "usr/bin/b")] {
        assert_eq!(reader.next_item().unwrap().unwrap().path, Path::new(name));
        assert_eq!(io::read_to_string(&mut reader).unwrap(), contents);
    }
    assert_eq!(reader.next_item().unwrap(), None);
}
