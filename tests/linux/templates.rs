//! Templates built from tiny images. A name in a FROM has a capital, so that no registry can be asked for it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tar::{EntryType, Header};
use tempfile::TempDir;

use crate::common::{Outcome, eventually};
use crate::images::{PASSWORD, Registry, TestImage, USERNAME, busybox_layer, filter, gzip, tar_of};
use crate::shared::{FORKLING, Sandbox, alone, share};

pub fn command(name: &str, options: &[&str]) -> Command {
    FORKLING.command(&[&["template", "build", name, "--memory", "128M", "--disk", "1G"], options].concat())
}

pub fn build(name: &str, options: &[&str]) -> Outcome {
    Outcome::of(&mut command(name, options), &[])
}

#[track_caller]
pub fn log_of(outcome: Outcome) -> String {
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    outcome.stderr
}

pub fn folder_of(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, contents)| fs::write(folder.path().join(name), contents).unwrap());
    folder
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// `name` is written as it is, however bad.
fn header(name: &str, kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(7);
    header.set_gid(8);
    header.set_cksum();
    header
}

/// Removes a file and a folder's contents, and adds a setuid file that has an attribute and a hard link.
fn upper_layer() -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for name in ["data/.wh.gone", "emptied/.wh..wh..opq"] {
        tar.append(&header(name, EntryType::Regular, 0, 0), &[][..]).unwrap();
    }
    tar.append_pax_extensions([("SCHILY.xattr.user.colour", &b"red"[..])]).unwrap();
    tar.append(&header("data/tool", EntryType::Regular, 0o4755, 2), &b"hi"[..]).unwrap();
    tar.append_link(&mut header("", EntryType::Link, 0o4755, 0), "data/twin", "data/tool").unwrap();
    tar.into_inner().unwrap()
}

#[test]
#[ignore = "slow"]
fn an_image_from_a_registry_a_layout_or_an_archive_keeps_its_files() {
    let _daemon = share();
    let lower = tar_of(&[
        ("data/gone", b"1"),
        ("data/link -> tool", b""),
        ("emptied/old", b"2"),
        ("www/index.html", b"served"),
    ]);
    let config = json!({"Env": ["COLOUR=blue"], "WorkingDir": "/www", "Cmd": ["httpd", "-f", "-p", "8000"]});
    let layers = vec![busybox_layer(), lower, upper_layer()];
    let (registry, image) = (Registry::start(true), TestImage::new(layers.clone(), config));
    let reference = registry.push("tiny", "1", &image);
    let auth = BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}"));
    let scratch = folder_of(&[(
        "config.json",
        json!({"auths": {&registry.host: {"auth": auth}}}).to_string().as_bytes(),
    )]);

    let options = ["--image", &reference, "--start-image-cmd", "--ready-cmd", "wget -qO- localhost:8000"];
    Outcome::of(command("Tiny", &options).env("DOCKER_CONFIG", "/nowhere"), &[]).refused(&registry.host);
    let log = log_of(Outcome::of(command("Tiny", &options).env("DOCKER_CONFIG", scratch.path()), &[]));
    assert!(log.contains("layer 3 of 3") && !(log + &FORKLING.logged()).contains(PASSWORD));
    let sandbox = Sandbox::create(&["-t", "Tiny"]);
    let script =
        "echo $COLOUR $PWD /data/* $(ls /emptied) $(cat /data/link); stat -c '%a %u:%g %h' /data/twin";
    assert_eq!(sandbox.sh(script), "blue /www /data/link /data/tool /data/twin hi\n4755 7:8 2");
    let as_in_docker = sandbox.exec(&["--user", "1001"], "echo $(id -g) ${LANG-unset} ${MPLBACKEND-unset}");
    assert_eq!(as_in_docker.ok(), "0 unset unset");
    assert_eq!(sandbox.fork(1)[0].sh("wget -qO- localhost:8000"), "served");
    // Another shape boots from the files, and starts the server again.
    let larger = Sandbox::create(&["-t", "Tiny", "--memory", "160M", "--disk", "3G"]);
    assert_eq!(
        larger.sh("wget -qO- localhost:8000; [ $(df -m / | awk 'END {print $2}') -gt 2500 ]"),
        "served"
    );

    // However it is stored, it is the same image. Its CMD does not start unasked.
    let (layout, saved) = (scratch.path().join("layout"), scratch.path().join("saved.tar"));
    image.write_layout(&layout);
    let manifest =
        json!([{"Config": "c.json", "RepoTags": ["tiny:1"], "Layers": ["0.tar", "1.tar", "2.tar"]}])
            .to_string();
    let files =
        [("c.json", &image.config[..]), ("0.tar", &layers[0]), ("1.tar", &layers[1]), ("2.tar", &layers[2])];
    fs::write(&saved, tar_of(&[&files[..], &[("manifest.json", manifest.as_bytes())]].concat())).unwrap();
    for path in [layout, saved] {
        let log = log_of(build("Tiny:local", &["--image", text(&path)]));
        assert!(log.contains("CACHED") && !log.contains("start:"), "{log}");
    }

    // A template of a sandbox has its processes, and its files for a later build.
    sandbox.sh("echo changed > index.html");
    FORKLING.ok(&["template", "build", "Live", "--from", &sandbox.0]);
    sandbox.sh("echo later > index.html");
    assert_eq!(FORKLING.ok(&["run", "-t", "Live", "--", "wget", "-qO-", "localhost:8000"]), "changed");
    let dockerfile = "FROM base\nCOPY --from=Live /data/tool /www/index.html /in/\n\
        RUN test $LANG = C.UTF-8 && cat /in/index.html && python3 -c \"import os; exit(os.getxattr('/in/tool', 'user.colour').decode())\"\n";
    let context = folder_of(&[("Dockerfile", dockerfile.as_bytes())]);
    let outcome = FORKLING.run(&["template", "build", "Both", "--memory", "128M", text(context.path())]);
    outcome.refused("exited with code 1; its last output was:\n  changed\n  red");
    FORKLING.ok(&["template", "rm", "Tiny", "Live"]);
}

const DOCKERFILE: &str = r#"ARG FOLDER=/app
FROM scratch AS root
ADD root.tar.gz /
FROM root AS make
COPY *.txt /src/
RUN cat /src/* > /made && echo making
FROM root AS never
RUN false
FROM root
ARG FOLDER
ARG WORD=plain
WORKDIR $FOLDER
COPY --from=make --chown=5:5 /made index.html
ENV GREETING="hello $WORD"
RUN echo $GREETING \
    > /greeting
USER 5
CMD ["httpd", "-f", "-p", "8000"]
"#;

#[test]
fn a_hostile_archive_touches_nothing_on_the_host() {
    let _daemon = share();
    let scratch = TempDir::new().unwrap();
    let image = |name: &str, tar: Vec<u8>| {
        let path = scratch.path().join(name);
        fs::write(&path, tar).unwrap();
        build("Hostile", &["--image", text(&path)])
    };
    let mut climbing = tar::Builder::new(Vec::new());
    climbing.append(&header("../../../climbed", EntryType::Regular, 0o644, 0), &[][..]).unwrap();
    image("climbing.tar", climbing.into_inner().unwrap()).refused("climbs out");

    // The home is what even the emulated host could write to.
    let home = text(FORKLING.home.path());
    let linked = tar_of(&[
        (&format!("{}/", &home[1..]), b""),
        (&format!("out -> {home}"), b""),
        ("out/planted", b"x"),
    ]);
    log_of(image("linked.tar", linked));
    assert!(!FORKLING.home.path().join("planted").exists());

    // Members of a gzip file may follow each other, so 2 GiB of zeros take a moment to make.
    let zeros = filter(&["gzip", "-9"], &vec![0; 16 << 20]).repeat(128);
    let bomb = [gzip(header("bomb", EntryType::Regular, 0o644, 2 << 30).as_bytes()), zeros].concat();
    image("bomb.tar.gz", bomb).refused("unpacks to more than");
    FORKLING.ok(&["template", "rm", "Hostile"]);
}

#[test]
#[ignore = "slow"]
fn a_build_whose_guest_panics_keeps_its_console() {
    let _daemon = share();
    let dockerfile = b"FROM scratch\nADD root.tar /\n\
        RUN echo c > /proc/sysrq-trigger; sleep 9999\n";
    let context = folder_of(&[("Dockerfile", dockerfile), ("root.tar", &busybox_layer())]);
    let outcome = build("Panics", &[text(context.path())]);
    let console = outcome.kept_console();
    assert!(console.contains("Kernel panic - not syncing: sysrq triggered crash"), "{console}");
    outcome.refused("the guest's kernel panicked: sysrq triggered crash");
}

mod long {
    use super::*;

    #[test]
    fn a_dockerfile_is_cached_step_by_step_and_a_failure_changes_nothing() {
        let _daemon = share();
        let context = folder_of(&[
            ("Dockerfile", DOCKERFILE.as_bytes()),
            ("root.tar.gz", &gzip(&busybox_layer())),
            ("a.txt", b"from a"),
            ("secret.txt", b"secret"),
            (".dockerignore", b"secret*"),
        ]);
        let (folder, other) = (text(context.path()), context.path().join("Other"));
        let ready = ["--ready-cmd", "wget -qO- localhost:8000"];
        let log = log_of(build("App", &[&[folder], &ready[..]].concat()));
        assert!(log.contains("  | making") && !log.contains("CACHED") && !log.contains("never"), "{log}");

        // As an editor on Windows saves it, and with one step changed by an argument.
        let saved = format!("\u{feff}# note\r\n{}", DOCKERFILE.replace('\n', "\r\n").replace("RUN ", "run "));
        fs::write(&other, saved).unwrap();
        let log = log_of(build("App:same", &["-f", text(&other), "--start-cmd", "true"]));
        assert_eq!(log.matches("CACHED").count(), 6, "{log}");
        let log = log_of(build(
            "App",
            &[&[folder, "--build-arg", "WORD=there", "--build-arg", "WROD=1"], &ready[..]].concat(),
        ));
        assert_eq!(log.matches("CACHED").count(), 5, "{log}");
        assert!(log.contains("has no ARG WROD"), "{log}");
        let built = FORKLING.client().template("App").unwrap().build;

        fs::write(&other, "FROM App\n\nRUN echo the cause; exit 3\n").unwrap();
        build("App:broken", &["-f", text(&other)]).refused(
            "line 3: RUN echo the cause; exit 3: it exited with code 3; its last output was:\n  the cause",
        );
        let starting = |options: &[&str]| build("App", &[&[folder, "--target", "root"], options].concat());
        starting(&["--start-cmd", "exit 4", "--ready-cmd", "false"])
            .refused("the start command exited with code 4");
        starting(&["--ready-cmd", "false", "--ready-timeout", "2s"]).refused("not ready after 2 s");
        assert_eq!(FORKLING.client().template("App").unwrap().build, built);
        let script = "wget -qO- localhost:8000; echo; cat /greeting; echo $GREETING $PWD $LANG; stat -c %u /proc/$(pidof httpd)";
        assert_eq!(Sandbox::create(&["-t", "App"]).sh(script), "from a\nhello there\nhello there /app\n5");
        FORKLING.ok(&["template", "rm", "App"]);
    }

    #[test]
    fn a_build_that_is_cut_short_leaves_nothing() {
        let _daemon = alone();
        let dockerfile = b"FROM scratch\nADD root.tar /\nWORKDIR /cut\nRUN echo begun && sleep 9999\n";
        let context = folder_of(&[("Dockerfile", dockerfile), ("root.tar", &busybox_layer())]);
        let begin = || -> (Child, BufReader<_>) {
            let mut child = command("Cut", &[text(context.path())]).stderr(Stdio::piped()).spawn().unwrap();
            let mut log = BufReader::new(child.stderr.take().unwrap());
            assert!(log.by_ref().lines().any(|line| line.unwrap() == "  | begun"));
            (child, log)
        };
        let (mut child, _log) = begin();
        assert_eq!(FORKLING.ok(&["ls", "--json"]), "[]");
        child.kill().and_then(|()| child.wait()).unwrap();
        eventually("the build ended", || fs::read_dir(FORKLING.home.incoming()).unwrap().count() == 0);

        let (mut child, mut log) = begin();
        FORKLING.restart(&[]);
        let mut said = String::new();
        log.read_to_string(&mut said).unwrap();
        assert!(
            child.wait().unwrap().code() == Some(125) && said.contains("the daemon is stopping"),
            "{said}"
        );
        assert_eq!(FORKLING.ok(&["ls", "--json"]), "[]");
        FORKLING.run(&["create", "-t", "Cut"]).refused("there is no template");
        assert!(FORKLING.ok(&["df"]).contains("build_cache"));
        FORKLING.ok(&["gc"]);
        assert!(!FORKLING.ok(&["df"]).contains("build_cache"));
    }
}
