//! BuildKit's additions to Dockerfiles, and templates of checkpoints.

use std::fs;

use crate::common::Outcome;
use crate::images::{busybox_layer, filter};
use crate::shared::{FORKLING, Sandbox, share};
use crate::templates::{command, folder_of, log_of, text};

const SECRET: &str = "kq7vx2m9-only-for-one-step";

const DOCKERFILE: &str = r#"FROM scratch
ARG ROUND
ADD root.tar.xz /
COPY --parents --exclude=*.md --chmod=+x tool* /bin/
RUN --mount=type=cache,target=/var/cache/rounds \
    --mount=source=input,target=/in/put \
    --mount=type=secret,id=token,required --mount=type=secret,id=token,env=TOKEN \
    --mount=type=tmpfs,target=/tmp --network=none \
    echo $ROUND >>/var/cache/rounds/all && touch /tmp/gone && ! touch /in/put && \
    echo $(cat /var/cache/rounds/all /in/put; wc -c </run/secrets/token) ${#TOKEN} $http_proxy >/seen
"#;

/// Whether any page of an export's memory or disk has that text. docs/formats.md describes the file.
pub fn has(export: &[u8], wanted: &str) -> bool {
    let frames = export.windows(4).enumerate().filter(|(_, magic)| *magic == b"\x28\xb5\x2f\xfd");
    frames.into_iter().any(|(start, _)| {
        let frame = zstd::Decoder::with_buffer(&export[start..]).unwrap().single_frame();
        let mut pages = Vec::new();
        let _ = std::io::Read::read_to_end(&mut { frame }, &mut pages);
        String::from_utf8_lossy(&pages).contains(wanted)
    })
}

#[test]
#[ignore = "slow"]
fn mounts_serve_one_step_and_a_secret_is_in_no_memory_and_on_no_disk() {
    let _daemon = share();
    let context = folder_of(&[
        ("Dockerfile", DOCKERFILE.as_bytes()),
        ("root.tar.xz", &filter(&["xz", "-0"], &busybox_layer())),
        ("input", b"bound-for-the-step\n"),
        ("tool", b"#!/bin/sh\ncat /seen"),
        ("tool.md", b""),
    ]);
    let build = |options: &[&str]| {
        let proxy = [text(context.path()), "--build-arg", "http_proxy=proxy"];
        Outcome::of(command("Mounts", &[&proxy, options].concat()).env("token", SECRET), &[])
    };
    build(&[]).refused("line 5: ");
    for round in ["ROUND=1", "ROUND=2"] {
        assert!(!log_of(build(&["--secret", "id=token", "--build-arg", round])).contains(SECRET));
    }
    let sandbox = Sandbox::create(&["-t", "Mounts"]);
    let script = "tool; echo $http_proxy$TOKEN $(ls -d /in /var/cache/* /tmp/* /run/secrets /.f* /bin/tool* 2>/dev/null)";
    assert_eq!(sandbox.sh(script), "1 2 bound-for-the-step 26 26 proxy\n/bin/tool");

    let export = context.path().join("export");
    FORKLING.ok(&["export", &sandbox.0, text(&export)]);
    let export = fs::read(export).unwrap();
    assert!(has(&export, "1 2 bound-for-the-step") && !has(&export, SECRET));
    assert!(!FORKLING.logged().contains(SECRET));
    FORKLING.ok(&["template", "rm", "Mounts"]);
}

mod long {
    use super::*;
    use crate::common::Forkling;

    #[test]
    fn add_fetches_from_a_private_address_only_if_egress_lists_it() {
        let host = crate::images::server::serve(|_| ("200 OK".into(), busybox_layer()));
        let dockerfile = format!(
            "FROM scratch\nADD --unpack http://{host}/root.tar /\nADD http://{host}/root.tar /kept/\n"
        );
        let context = folder_of(&[("Dockerfile", dockerfile.as_bytes())]);
        let forkling = Forkling::new("downloads");
        let build = ["template", "build", "Added", text(context.path()), "--memory", "128M"];
        forkling.run(&build).refused("line 2: ");

        forkling.restart(&["--egress", &host.replace("127.0.0.1", "localhost")]);
        forkling.ok(&build);
        let seen =
            forkling.ok(&["run", "-t", "Added", "--", "busybox", "stat", "-c", "%a %s", "/kept/root.tar"]);
        assert_eq!(seen, format!("600 {}", busybox_layer().len()));
    }

    #[test]
    fn a_template_of_a_checkpoint_has_its_memory() {
        let _daemon = share();
        let sandbox = Sandbox::base();
        sandbox.eval("x = 1");
        let checkpoint = FORKLING.ok(&["checkpoint", &sandbox.0]);
        sandbox.eval("x = 2");
        FORKLING.ok(&["template", "build", "Kept", "--from", &checkpoint]);
        FORKLING.ok(&["rm", &checkpoint]);
        let made = Sandbox::create(&["-t", "Kept"]);
        assert_eq!((made.eval("x"), made.sh("hostname")), ("1".into(), made.0.clone()));
        FORKLING.ok(&["template", "rm", "Kept"]);
    }
}
