//! Pulls from Debian's docker-registry, and from stand-ins for what it cannot do alone.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use forkling_sources::registry::{Credentials, Options, pull};
use forkling_sources::{Digest, Image};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PASSWORD, Registry, TestImage, USERNAME, busybox_layer, filter, index, tar_of};
use crate::{assert_fails, tars};

fn image(text: &str) -> TestImage {
    TestImage::new(vec![tar_of(&[("file", text.as_bytes())])], Value::Null)
}

fn pull_as(password: Option<&str>, reference: &str, content: &TempDir) -> forkling_sources::Result<Image> {
    let credentials =
        password.map(|password| Credentials { username: USERNAME.into(), password: password.into() });
    pull(reference, &Options { credentials, plain_http: false }, content.path(), &|_| {})
}

fn basic() -> String {
    BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}"))
}

#[test]
fn images_are_pulled_by_tag_index_and_digest_and_fetched_once() {
    let (registry, content) = (Registry::start(false), TempDir::new().unwrap());
    let layers = vec![busybox_layer(), tar_of(&[("file", b"top")])];
    let (source, other) =
        (TestImage::new(layers.clone(), json!({"User": "7"})), TestImage { docker: true, ..image("other") });
    let reference = registry.push("team/app", "v1", &source);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let last = Cell::new(None);
                pull(&reference, &Options::default(), content.path(), &|at| last.set(Some(at))).unwrap();
                let total = source.blobs.iter().map(|blob| blob.len() as u64).sum();
                assert_eq!(last.get().map(|at| (at.bytes, at.total_bytes)), Some((total, total)));
            });
        }
    });
    let pulled = |reference: &str| pull_as(None, reference, &content).map(|image| image.digest);
    assert_eq!(pulled(&registry.push("team/app", "docker", &other)).unwrap(), Digest::of(&other.config));
    assert_fails(pulled(&format!("{}/team/app:v2", registry.host)), "no such image");

    // The registry loses a layer, and nobody notices.
    let hex = Digest::of(&source.blobs[0]).hex();
    let stored =
        registry.folder.path().join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]));
    fs::write(stored, "rot").unwrap();
    let entries = [(&other, "arm64"), (&source, "amd64")].map(|(image, architecture)| {
        let mut entry = image.entry();
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry
    });
    let digest = Digest::of(&source.config);
    assert_eq!(pulled(&registry.push_manifest("team/app", "both", &index(&entries))).unwrap(), digest);
    assert_fails(
        pulled(&registry.push_manifest("team/app", "arm", &index(&entries[..1]))),
        "only for linux/arm64",
    );
    let fresh = TempDir::new().unwrap();
    assert_fails(pull_as(None, &reference, &fresh), "is damaged");
    assert!(
        Image::reopen(fresh.path(), &digest).is_err()
            && !fresh.path().join("blobs/sha256").join(hex).exists()
    );
    let pinned = format!("{}/team/app@{}", registry.host, other.entry()["digest"].as_str().unwrap());
    assert_eq!(pull_as(None, &pinned, &fresh).unwrap().digest, Digest::of(&other.config));

    drop(registry);
    assert_eq!(tars(&Image::reopen(content.path(), &digest).unwrap()).unwrap(), layers);
    assert_eq!(pulled(&pinned).unwrap(), Digest::of(&other.config));
}

/// The environment can only be set safely for a new process, so the test runs itself again.
#[test]
fn a_private_registry_needs_a_trusted_certificate_and_the_saved_login() {
    let content = TempDir::new().unwrap();
    if let Ok(reference) = env::var("TEST_REFERENCE") {
        assert_fails(pull_as(None, &reference, &content), "needs credentials");
        assert_fails(pull_as(Some("wrong"), &reference, &content), "denies access to ann");
        assert!(Credentials::from_docker_config("127.0.0.1:1/app").unwrap().is_none());
        let options =
            Options { credentials: Credentials::from_docker_config(&reference).unwrap(), plain_http: false };
        assert_eq!(
            pull(&reference, &options, content.path(), &|_| {}).unwrap().digest,
            Digest::of(&image("secret").config)
        );
        return;
    }
    let folder = content.path();
    let certify = "cd \"$0\" && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem";
    filter(&["sh", "-c", certify, folder.to_str().unwrap()], b"");
    let registry = Registry::start_with(true, Some(folder));
    let reference = registry.push("app", "v1", &image("secret"));
    assert_fails(pull_as(Some(PASSWORD), &reference, &content), "certificate");

    let (helper, answer) =
        (folder.join("docker-credential-test"), json!({"Username": USERNAME, "Secret": PASSWORD}));
    fs::write(&helper, format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {}' ] && echo '{answer}'", registry.host))
        .unwrap();
    fs::set_permissions(helper, fs::Permissions::from_mode(0o755)).unwrap();
    let stale = json!({"username": USERNAME, "password": "stale"});
    for config in [
        json!({"auths": {format!("https://{}/v2/", registry.host): {"auth": basic()}}}),
        json!({"credsStore": "test"}),
        json!({"credsStore": "missing", "credHelpers": {&registry.host: "test"}}),
        json!({"credsStore": "missing", "auths": {&registry.host: {"auth": basic()}}}),
        json!({"credsStore": "test", "auths": {&registry.host: stale, "127.0.0.1:1": {"auth": ""}}}),
    ] {
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        let mut again = Command::new(env::current_exe().unwrap());
        again.arg("a_private_registry_needs").env("TEST_REFERENCE", &reference).env("DOCKER_CONFIG", folder);
        again.env("SSL_CERT_FILE", folder.join("cert.pem"));
        // Nothing listens there, and a registry on loopback is reached without it.
        again.env("HTTPS_PROXY", "http://127.0.0.1:1").env_remove("NO_PROXY").env_remove("no_proxy");
        again.env("PATH", env::join_paths([folder, Path::new("/usr/bin"), Path::new("/bin")]).unwrap());
        let output = again.output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
}

/// Answers each request's target and authorization with a status, perhaps more header lines, and a body.
fn serve(answer: impl Fn(&str, Option<&str>) -> (String, Vec<u8>) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            let mut reader = BufReader::new(&stream);
            if !reader.fill_buf().unwrap().starts_with(b"GET ") {
                continue;
            }
            let lines: Vec<_> =
                reader.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let authorization = lines.iter().find_map(|line| line.strip_prefix("authorization: "));
            let (status, body) = answer(lines[0].split(' ').nth(1).unwrap(), authorization);
            let head =
                format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
            (&stream).write_all(&[head.into_bytes(), body].concat()).unwrap();
        }
    });
    host
}

#[test]
fn a_token_is_fetched_and_does_not_follow_a_redirect_to_another_server() {
    let (source, content) = (image("public"), TempDir::new().unwrap());
    let (manifest, digest) = (source.manifest().to_string(), Digest::of(&source.config));
    let storage = serve(move |target, authorization| {
        // A second redirect, within the other server, must not bring the token back.
        if !target.starts_with("/stored/") && authorization.is_none() {
            return (format!("307 Moved\r\nlocation: /stored{target}"), Vec::new());
        }
        let blob = source
            .blobs
            .iter()
            .chain([&source.config])
            .find(|blob| target.ends_with(&Digest::of(blob).hex()));
        (if authorization.is_none() { "200 OK" } else { "400 Leaked" }.into(), blob.unwrap().clone())
    });
    let tokens = serve(|target, authorization| {
        assert_eq!(target, "/token?service=a%2C+b&scope=repository%3Aapp%3Apull");
        let known = authorization.is_none_or(|given| given == format!("Basic {}", basic()));
        (if known { "200 OK" } else { "401 No" }.into(), br#"{"access_token": "t0k"}"#.into())
    });
    let challenge =
        format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{tokens}/token\",service=\"a, b\"");
    let host = serve(move |target, authorization| match target {
        _ if authorization != Some("Bearer t0k") => (challenge.clone(), Vec::new()),
        "/v2/app/manifests/moved" => ("307 Moved\r\nlocation: /v2/app/manifests/latest".into(), Vec::new()),
        "/v2/app/manifests/loop" => (format!("307 Moved\r\nlocation: {target}"), Vec::new()),
        _ if target.contains("/manifests/") => ("200 OK".into(), manifest.clone().into()),
        _ => (format!("307 Moved\r\nlocation: http://{storage}{target}"), Vec::new()),
    });
    assert_eq!(pull_as(Some(PASSWORD), &format!("{host}/app"), &content).unwrap().digest, digest);
    assert_eq!(pull_as(None, &format!("{host}/app:moved"), &content).unwrap().digest, digest);
    assert_fails(pull_as(Some("wrong"), &format!("{host}/app"), &content), "denies access");
    assert_fails(pull_as(None, &format!("{host}/app:loop"), &content), "redirects too often");
    assert_fails(pull_as(None, &format!("{host}/app@{}", Digest::of(b"another")), &content), "is damaged");
}

#[test]
fn a_failed_pull_says_why_and_shows_no_signed_url() {
    let content = TempDir::new().unwrap();
    let host = serve(|target, _| match target.rsplit('/').next().unwrap() {
        "closed" => ("307 Moved\r\nlocation: http://127.0.0.1:1/blob?signature=secret".into(), Vec::new()),
        "malformed" => ("307 Moved\r\nlocation: http://[/blob?signature=secret".into(), Vec::new()),
        "limited" => ("429 No".into(), br#"{"errors": [{"message": "slow down"}]}"#.into()),
        _ => ("200 OK".into(), vec![b' '; (16 << 20) + 1]),
    });
    for (tag, reason) in [
        ("closed", "cannot reach 127.0.0.1:1: Connection refused"),
        ("malformed", "is malformed"),
        ("limited", "rate limit is reached (429 Too Many Requests: slow down)"),
        ("huge", "over the limit of 16 MiB"),
    ] {
        let error = pull_as(None, &format!("{host}/app:{tag}"), &content).unwrap_err().to_string();
        assert!(error.contains(reason) && !error.contains("secret"), "{error}");
    }
}
