//! Compares folders of this machine, and has Git judge the patches.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use forkling_protocol::Surveyed;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rustix::fs::FileType;

use super::diff::compare_files;
use super::files::{Files, escape, unescape};
use crate::{Diff, DiffOptions, Result};

/// A folder that stands for a guest's disk.
struct Disk(PathBuf, BTreeMap<String, Surveyed>);

impl Disk {
    fn survey(top: PathBuf, root: &str) -> Self {
        let (mut all, mut waiting) = (BTreeMap::new(), vec![top.join(&root[1..])]);
        while let Some(path) = waiting.pop() {
            let found = fs::symlink_metadata(&path).unwrap();
            if found.is_dir() {
                waiting.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            let target = fs::read_link(&path).ok().map(|target| escape(&target));
            let (mode, size, inode) = (found.mode(), found.len(), found.ino());
            let file = Surveyed { path: String::new(), mode, owner: (0, 0), size, inode, changed: 0, target };
            all.insert(format!("/{}", escape(path.strip_prefix(&top).unwrap())), file);
        }
        Self(top, all)
    }
}

impl Files for Disk {
    fn all(&self) -> &BTreeMap<String, Surveyed> {
        &self.1
    }

    fn sealed_at(&self) -> SystemTime {
        SystemTime::now()
    }

    fn open(&self, path: &str) -> Result<Box<dyn Read>> {
        Ok(Box::new(File::open(self.0.join(unescape(&path[1..]))).unwrap()))
    }

    fn look_up(&self, path: &str) -> Result<Option<FileType>> {
        let found = fs::metadata(self.0.join(unescape(&path[1..])));
        Ok(found.ok().map(|found| FileType::from_raw_mode(found.mode())))
    }
}

fn sh(folder: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", script])
        .current_dir(folder)
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Makes a/repo with `before`, and b/repo from a copy with `change`.
fn sides(before: &str, change: &str) -> tempfile::TempDir {
    let top = tempfile::tempdir().unwrap();
    sh(
        top.path(),
        &format!("mkdir -p a/repo; (cd a/repo; git init -q; {before}); cp -a a b; cd b/repo; {change}"),
    );
    top
}

fn diff(top: &Path, root: &str, adjust: impl FnOnce(&mut DiffOptions)) -> Result<Diff> {
    let mut options = DiffOptions { paths: vec![root.into()], relative: true, ..DiffOptions::default() };
    adjust(&mut options);
    let [old, new] = ["a", "b"].map(|side| Disk::survey(top.join(side), root));
    compare_files(&old, &new, &options, &options.selection()?)
}

/// Applies the patch to the first side, and checks that Git then sees no difference from the second, and back.
fn check_round_trip(top: &Path) -> String {
    let patch = diff(top, "/repo", |options| (options.patches, options.gitignore) = (true, true))
        .unwrap()
        .patch
        .unwrap();
    fs::write(top.join("patch"), &patch).unwrap();
    let tree = |side: &str, first: &str| {
        sh(&top.join(side).join("repo"), &format!("{first}; git add -A; git write-tree"))
    };
    let before = tree("a", "true");
    assert_eq!(tree("a", "git apply --allow-empty ../../patch"), tree("b", "true"), "{patch}");
    assert_eq!(tree("a", "git apply --allow-empty -R ../../patch"), before, "{patch}");
    patch
}

#[test]
fn git_applies_modes_links_renames_and_binary_files() {
    let top = sides(
        r#"seq 30 > moved; seq 100 140 > edited-and-moved; echo x > mode; ln -s a link; printf '\0\1' > binary
        printf 'a\rb\r\nc' > endings; printf '\351\n' > latin; : > empty-gone; mkdir folder; echo in > folder/file
        echo flat > to-folder; printf '\0gone' > binary-gone; echo 1 > 'a b'; ln -s nowhere moved-link"#,
        r#"mkdir new; mv moved new/; mv edited-and-moved other; echo 141 >> other; chmod +x mode other; ln -sfn b link
        head -c 999 /dev/urandom >> binary; printf 'a\rB\r\nc\n' > endings; printf '\352\n' > latin; rm empty-gone binary-gone
        : > empty; rm -r folder to-folder; echo flat! > folder; mkdir to-folder; echo deep > to-folder/file; echo 2 > 'a b'
        printf '\033[2J\n' > "$(printf 'odd\377\n"\\x41')"; mv moved-link link2; echo new > ' lead'"#,
    );
    let patch = check_round_trip(top.path());
    for line in
        ["rename from moved\nrename to new/moved", "rename to other", "new mode 100755", "GIT binary patch"]
    {
        assert!(patch.contains(line), "{line} in {patch}");
    }
}

#[test]
fn a_file_may_become_a_link() {
    let top = sides("echo a > one; ln -s a two", "rm one two; ln -s b one; echo b > two");
    let patch = diff(top.path(), "/repo", |options| (options.patches, options.gitignore) = (true, true))
        .unwrap()
        .patch;
    fs::write(top.path().join("patch"), patch.unwrap()).unwrap();
    assert_eq!(sh(&top.path().join("a/repo"), "git apply ../../patch; readlink one; cat two"), "b\nb\n");
}

#[test]
fn what_git_ignores_is_left_out_unless_it_is_tracked() {
    let top = sides(
        r"printf '\357\273\277*.log\r\n!keep.log\r\n/build/\r\n{a,b}\r\n' > .gitignore; mkdir build src; echo '*.tmp' > src/.gitignore
        echo private >> .git/info/exclude; echo 1 > build/tracked; echo 1 > later; git add -f .",
        "touch a a.log keep.log private top.tmp src/x.tmp src/y.log build/new .git/new; mkdir src/build; touch src/build/z
        echo 2 > build/tracked; echo 2 > later; echo later >> .gitignore",
    );
    let paths = |root: &str, exclude: &[&str]| {
        let exclude = exclude.iter().map(|pattern| pattern.to_string()).collect();
        let found = diff(top.path(), root, |options| (options.gitignore, options.exclude) = (true, exclude));
        Vec::from_iter(found.unwrap().files.into_iter().map(|file| file.path)).join(" ")
    };
    assert_eq!(
        paths("/repo", &[]),
        ".gitignore a build/tracked keep.log later src/build src/build/z top.tmp"
    );
    assert_eq!(paths("/repo/src", &["repo", "src"]), "build build/z");
    assert_eq!(
        paths("/repo", &["/build", "*.tmp", "/repo/a", "./src/build/z", ".*"]),
        "keep.log later src/build"
    );
    check_round_trip(top.path());
}

#[test]
fn git_applies_any_change_of_lines() {
    let text = || {
        prop::collection::vec(prop::sample::select(&["a\n", "b\n", "\n", "c\r", "-- d\n", "\\", "é"]), 0..40)
    };
    let config =
        Config { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    proptest!(config, |(files in prop::collection::vec([text(), text()], 40))| {
        let top = sides("true", "true");
        for (number, texts) in files.iter().enumerate() {
            for (side, text) in ["a", "b"].iter().zip(texts) {
                fs::write(top.path().join(format!("{side}/repo/{number}")), text.concat()).unwrap();
            }
        }
        check_round_trip(top.path());
    });
}
