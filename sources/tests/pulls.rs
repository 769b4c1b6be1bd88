//! Pulls from Debian's docker-registry, and from stand-ins for what it cannot do alone.

use std::cell::Cell;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::{env, fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use forkling_sources::registry::{Credentials, Options, last_pulled, pull};
use forkling_sources::{Digest, Error, Image};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::server;
use crate::support::{PASSWORD, Registry, TestImage, USERNAME, busybox_layer, filter, index, tar_of};
use crate::{assert_fails, tars};

fn image(text: &str) -> TestImage {
    TestImage::new(vec![tar_of(&[("file", text.as_bytes())])], Value::Null)
}

fn pull_as(password: Option<&str>, reference: &str, content: &TempDir) -> forkling_sources::Result<Image> {
    let credentials =
        password.map(|password| Credentials { username: USERNAME.into(), password: password.into() });
    pull(reference, &Options { credentials, ..Options::default() }, content.path(), &|_| {})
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
    assert!(matches!(pulled(&reference), Err(Error::Unavailable { .. })));
    assert_eq!(last_pulled(&reference, content.path()).unwrap().digest, digest);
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
        let options = Options {
            credentials: Credentials::from_docker_config(&reference).unwrap(),
            ..Options::default()
        };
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

/// Answers by a request's target and authorization.
fn serve(answer: impl Fn(&str, Option<&str>) -> (String, Vec<u8>) + Send + 'static) -> String {
    server::serve(move |request| answer(&request.target, request.header("authorization")))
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
        "limited" => {
            ("429 No\r\nretry-after: 3600".into(), br#"{"errors": [{"message": "slow down"}]}"#.into())
        }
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

#[test]
fn an_identity_token_is_traded_and_a_broken_download_goes_on() {
    let (source, content) = (image("text"), TempDir::new().unwrap());
    let (manifest, digest) = (source.manifest().to_string(), Digest::of(&source.config));
    let tokens = server::serve(|request| {
        let form =
            "scope=repository%3Aapp%3Apull&grant_type=refresh_token&client_id=forkling&refresh_token=id";
        (if request.body == form { "200 OK" } else { "401 No" }.into(), br#"{"access_token": "t0k"}"#.into())
    });
    let (ranges, asked) = mpsc::channel();
    let is_busy = Cell::new(true);
    let host = server::serve(move |request| {
        let layer = &source.blobs[0];
        if request.header("authorization") != Some("Bearer t0k") {
            (format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{tokens}/\""), Vec::new())
        } else if is_busy.replace(false) {
            ("503 Busy".into(), Vec::new())
        } else if request.target.contains("/manifests/") {
            ("200 OK".into(), manifest.clone().into())
        } else if request.target.ends_with(&digest.hex()) {
            ("200 OK".into(), source.config.clone())
        } else if let Some(range) = request.header("range") {
            ranges.send(range.to_owned()).unwrap();
            (format!("206 Part\r\ncontent-range: bytes 20-{}/*", layer.len() - 1), layer[20..].to_vec())
        } else {
            (format!("200 OK\r\ncontent-length: {}", layer.len()), layer[..20].to_vec())
        }
    });
    let credentials = Some(Credentials { username: "<token>".into(), password: "id".into() });
    let image =
        pull(&format!("{host}/app"), &Options { credentials, ..Options::default() }, content.path(), &|_| {});
    assert_eq!(tars(&image.unwrap()).unwrap(), [tar_of(&[("file", b"text")])]);
    assert_eq!(Vec::from_iter(asked.try_iter()), ["bytes=20-"]);
}
