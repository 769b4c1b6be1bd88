//! Packing a build context, and what COPY and ADD take from it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::SystemTime;

use forkling_sources::context::{pack, select};
use forkling_sources::dockerfile::Copy;
use forkling_sources::{Digest, Result};
use tempfile::{NamedTempFile, TempDir};

use crate::support::{filter, gzip, tar_of};
use crate::{LIMIT, assert_fails};

fn folder_of(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    tar::Archive::new(&tar_of(files)[..]).unpack(folder.path()).unwrap();
    folder
}

fn packed(folder: &Path) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    pack(folder, Some(&folder.join("Dockerfile")), &file).unwrap();
    file
}

/// Each name, with its contents if it has any.
fn listing(tar: impl Read) -> String {
    let line = |entry: io::Result<tar::Entry<_>>| {
        let mut entry = entry.unwrap();
        let contents = io::read_to_string(&mut entry).unwrap();
        format!("{}={contents}", entry.path().unwrap().display()).trim_end_matches('=').to_owned()
    };
    tar::Archive::new(tar).entries().unwrap().map(line).collect::<Vec<_>>().join(" ")
}

fn take(context: &NamedTempFile, sources: &str, is_add: bool) -> Result<(String, Digest)> {
    take_with(context, sources, Copy { is_add, ..Copy::default() })
}

fn take_with(context: &NamedTempFile, sources: &str, flags: Copy) -> Result<(String, Digest)> {
    let (copy, mut tar) =
        (Copy { sources: sources.split(' ').map(Into::into).collect(), ..flags }, Vec::new());
    let digest = select(context.path(), &copy, LIMIT, &mut tar)?;
    Ok((listing(&tar[..]), digest))
}

#[test]
fn parents_are_kept_and_patterns_left_out() {
    let names = ["top.json", "a/one.json", "a/b/two.json", "a/b/note.md"];
    let context = packed(folder_of(&names.map(|name| (name, &b""[..]))).path());
    let taken = |sources, parents, exclude: &[&str]| {
        let exclude = exclude.iter().map(ToString::to_string).collect();
        take_with(&context, sources, Copy { parents, exclude, ..Copy::default() }).unwrap().0
    };
    assert_eq!(taken("**/*.json", true, &[]), ". top.json a/one.json a/b/two.json");
    assert_eq!(taken("a/./b/*.md", true, &[]), ". b/note.md");
    assert_eq!(taken("a", false, &["b"]), ". . one.json");
    assert_eq!(taken("a/b/*", false, &["*.md"]), ". two.json");
}

#[test]
fn add_unpacks_xz_and_bzip2() {
    for program in ["xz", "bzip2"] {
        let archive = filter(&[program], &tar_of(&[("inner", b"text")]));
        let context = packed(folder_of(&[("archive", &archive)]).path());
        assert_eq!(take(&context, "archive", true).unwrap().0, ". inner=text");
    }
}

#[test]
fn dockerignore_follows_dockers_rules() {
    let names = [
        "a.log",
        "b.md",
        "src/c.log",
        "src/d.md",
        "src/e1",
        "src/ex",
        "out/deep/keep",
        "out/deep/x",
        "out/y/z",
    ];
    let folder = folder_of(&names.map(|name| (name, &b""[..])));
    let rules = "\u{feff}*.md\r\n# note\r\n\r\n  **/*.log  \r\n/out/\r\n! out/**/keep\r\n./src/../src/e[0-9]\r\n.docker?gnore";
    fs::write(folder.path().join(".dockerignore"), rules).unwrap();
    assert_eq!(
        listing(packed(folder.path()).reopen().unwrap()),
        ". out out/deep out/deep/keep src src/d.md src/ex"
    );

    fs::write(folder.path().join("Dockerfile.dockerignore"), "*\n!b.md").unwrap();
    assert_eq!(listing(packed(folder.path()).reopen().unwrap()), ". b.md");
    fs::write(folder.path().join(".dockerignore"), "a\n[b").unwrap();
    assert_fails(pack(folder.path(), None, io::sink()), "line 2");
}

#[test]
fn sources_are_files_contents_of_folders_wildcards_and_links_inside() {
    let outside = folder_of(&[("secret", b"no")]);
    let link = format!("out -> {}", outside.path().display());
    let files =
        [("a.txt", &b"A"[..]), ("b.txt", b"B"), ("d/e/f", b"F"), ("d/up -> ../a.txt", b""), (&link, b"")];
    let folder = folder_of(&files);
    let compressed = NamedTempFile::new().unwrap();
    fs::write(&compressed, gzip(&tar_of(&files))).unwrap();
    for context in [packed(folder.path()), compressed] {
        for (sources, expected) in [
            ("./a.txt", "a.txt=A"),
            ("b.txt /a.txt", ". b.txt=B a.txt=A"),
            ("*.txt none*", ". a.txt=A b.txt=B"),
            ("d/", ". e e/f=F up"),
            ("d/up", "up=A"),
            ("d/*/f", "f=F"),
        ] {
            assert_eq!(take(&context, sources, false).unwrap().0, expected);
        }
        for source in [
            "none",
            "out/secret",
            "a.txt/x",
            &format!("../{}/secret", outside.path().file_name().unwrap().display()),
        ] {
            assert_fails(take(&context, source, false), "does not exist");
        }
    }
}

#[test]
fn the_digest_follows_what_is_copied_but_not_its_times() {
    let folder = folder_of(&[("src/a", b"1"), ("other", b"1")]);
    let (file, digest) =
        (folder.path().join("src/a"), || take(&packed(folder.path()), "src", false).unwrap().1);
    let mut seen = vec![digest()];
    File::open(&file).unwrap().set_modified(SystemTime::now()).unwrap();
    fs::write(folder.path().join("other"), "2").unwrap();
    assert_eq!(digest(), seen[0]);
    let changes: [&dyn Fn() -> io::Result<()>; 3] = [
        &|| fs::write(&file, "2"),
        &|| fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o600)),
        &|| fs::rename(&file, file.with_file_name("b")),
    ];
    for change in changes {
        change().unwrap();
        assert!(!seen.contains(&digest()));
        seen.push(digest());
    }
}

#[test]
fn add_unpacks_tars_within_the_limit_and_nothing_else() {
    let tar = tar_of(&[("in/x", b"X")]);
    let bomb = gzip(&tar_of(&[("zeros", &vec![0; 9 << 20])]));
    let folder =
        folder_of(&[("plain", &tar), ("packed", &gzip(&tar)), ("not.tar", b"text"), ("bomb", &bomb)]);
    let context = packed(folder.path());
    assert_eq!(take(&context, "plain", true).unwrap().0, ". in/x=X");
    assert_eq!(take(&context, "packed", true).unwrap().0, ". in/x=X");
    assert_eq!(take(&context, "not.tar", true).unwrap().0, "not.tar=text");
    assert!(take(&context, "plain", false).unwrap().0.starts_with("plain=in/x"));
    assert_fails(take(&context, "bomb", true), "more than the limit");
}
