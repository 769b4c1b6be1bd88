//! Images in files.

use std::fs;
use std::path::{Path, PathBuf};

use forkling_sources::{Digest, Image};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{TestImage, descriptor, filter, gzip, index, tar_of};
use crate::{LIMIT, assert_fails, tars};

fn layers() -> Vec<Vec<u8>> {
    ["one", "two", "three"].map(|name| tar_of(&[(name, name.as_bytes())])).into()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn save(folder: &TempDir, bytes: &[u8]) -> PathBuf {
    let path = folder.path().join(Digest::of(bytes).hex());
    fs::write(&path, bytes).unwrap();
    path
}

fn open(path: &Path) -> forkling_sources::Result<Image> {
    Image::open(path, None, LIMIT)
}

#[test]
fn a_layout_gives_the_same_image_as_a_folder_a_tar_or_a_stored_copy() {
    let (layout, files, content) =
        (TempDir::new().unwrap(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let settings =
        json!({"Env": ["A=b=c"], "User": "7", "WorkingDir": "", "Cmd": ["sh"], "Entrypoint": null});
    let mut source = TestImage::new(layers(), settings);
    (source.blobs[1], source.blobs[2]) = (zstd(&layers()[1]), layers()[2].clone());
    source.write_layout(layout.path());
    let tar = filter(&["tar", "-cC", layout.path().to_str().unwrap(), "."], b"");

    for path in
        [layout.path().into(), save(&files, &tar), save(&files, &gzip(&tar)), save(&files, &zstd(&tar))]
    {
        let opened = open(&path).unwrap();
        opened.store(content.path()).unwrap();
        for image in [Image::reopen(content.path(), &opened.digest).unwrap(), opened] {
            assert_eq!((image.digest, tars(&image).unwrap()), (Digest::of(&source.config), layers()));
            let config = image.config;
            assert_eq!((&*config.env["A"], config.user.as_deref(), config.workdir), ("b=c", Some("7"), None));
            assert_eq!((config.cmd, config.entrypoint), (vec!["sh".to_owned()], vec![]));
        }
    }
}

#[test]
fn an_old_docker_save_may_link_its_layers_and_hold_several_images() {
    let files = TempDir::new().unwrap();
    let layer = &layers()[0];
    let [twice, once] = [2, 1].map(|count| TestImage::new(vec![layer.clone(); count], Value::Null));
    let manifest = json!([
        {"Config": "twice.json", "RepoTags": ["app:latest"], "Layers": ["a/layer.tar", "b/layer.tar"]},
        {"Config": "once.json", "RepoTags": ["app:old"], "Layers": ["a/layer.tar"]},
    ]);
    let path = save(
        &files,
        &gzip(&tar_of(&[
            ("a/layer.tar", layer),
            ("b/layer.tar -> ../a/layer.tar", b""),
            ("twice.json", &twice.config),
            ("once.json", &once.config),
            ("manifest.json", manifest.to_string().as_bytes()),
        ])),
    );
    assert_fails(open(&path), "choose one of app:latest, app:old");
    assert_fails(Image::open(&path, Some("other"), LIMIT), "no image other, only app:latest");
    Image::open(&path, Some("app"), LIMIT).unwrap().store(files.path()).unwrap();
    let image = Image::reopen(files.path(), &Digest::of(&twice.config)).unwrap();
    assert_eq!(tars(&image).unwrap(), [layer.clone(), layer.clone()]);
}

#[test]
fn a_configuration_as_docker_writes_it_keeps_its_shell_and_must_be_for_amd64() {
    let layout = TempDir::new().unwrap();
    let open_for = |architecture| {
        let settings = json!({
            "Shell": ["bash", "-c"], "Env": null, "Labels": null, "Volumes": null, "OnBuild": null,
            "ExposedPorts": {"80/tcp": {}}, "ArgsEscaped": true,
        });
        let rootfs = json!({"type": "layers", "diff_ids": null});
        let config =
            json!({"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs});
        TestImage { config: config.to_string().into(), blobs: Vec::new(), docker: true }
            .write_layout(layout.path());
        open(layout.path())
    };
    assert_eq!(open_for("amd64").unwrap().config.shell, ["bash", "-c"]);
    assert_fails(open_for("arm64"), "only for linux/arm64");
}

#[test]
fn an_index_is_searched_by_name_and_platform() {
    let layout = TempDir::new().unwrap();
    let images: Vec<_> = layers().into_iter().map(|layer| TestImage::new(vec![layer], Value::Null)).collect();
    images.iter().for_each(|image| image.write_layout(layout.path()));
    let with = |mut entry: Value, key: &str, value| {
        entry[key] = value;
        entry
    };
    let on = |image: &TestImage, architecture| {
        with(image.entry(), "platform", json!({"os": "linux", "architecture": architecture}))
    };
    let nested = |name, entries: &[Value]| {
        let bytes = index(entries).to_string().into_bytes();
        fs::write(layout.path().join("blobs/sha256").join(Digest::of(&bytes).hex()), &bytes).unwrap();
        with(descriptor("", &bytes), "annotations", json!({"org.opencontainers.image.ref.name": name}))
    };
    let both = nested("both", &[on(&images[0], "arm64"), on(&images[1], "amd64")]);
    let foreign = nested("foreign", &[on(&images[0], "arm64"), on(&images[2], "s390x")]);
    fs::write(layout.path().join("index.json"), index(&[both, foreign]).to_string()).unwrap();

    assert_fails(open(layout.path()), "choose one of both, foreign");
    assert_eq!(
        Image::open(layout.path(), Some("both"), LIMIT).unwrap().digest,
        Digest::of(&images[1].config)
    );
    assert_fails(Image::open(layout.path(), Some("foreign"), LIMIT), "only for linux/arm64, linux/s390x");
}

#[test]
fn a_root_file_system_is_one_layer_even_with_a_manifest_of_its_own() {
    let files = TempDir::new().unwrap();
    let tar = tar_of(&[("manifest.json", b"{}"), ("etc/motd", b"hello")]);
    for bytes in [tar.clone(), gzip(&tar), zstd(&tar)] {
        let image = open(&save(&files, &bytes)).unwrap();
        assert_eq!((image.digest, tars(&image).unwrap()), (Digest::of(&bytes), vec![tar.clone()]));
    }
}

#[test]
fn what_is_not_an_image_is_refused_with_the_reason() {
    let files = TempDir::new().unwrap();
    assert_fails(open(files.path()), "neither index.json nor manifest.json");
    assert_fails(open(&save(&files, b"")), "empty");
    assert_fails(open(&save(&files, b"FROM python")), "not a tar archive");
    assert_fails(open(&save(&files, &tar_of(&[("big", &[1; 5000])])[..2000])), "cut short");
}

#[test]
fn a_layer_that_is_not_the_promised_one_fails_when_read() {
    let layout = TempDir::new().unwrap();
    let mut source = TestImage::new(vec![layers()[0].clone()], Value::Null);
    source.write_layout(layout.path());
    fs::write(layout.path().join("blobs/sha256").join(Digest::of(&source.blobs[0]).hex()), &layers()[0])
        .unwrap();
    assert_fails(tars(&open(layout.path()).unwrap()), &format!("should be {}", Digest::of(&source.blobs[0])));
    assert_fails(open(layout.path()).unwrap().store(&layout.path().join("content")), "is damaged");

    source.blobs[0] = gzip(&layers()[1]);
    source.write_layout(layout.path());
    assert_fails(tars(&open(layout.path()).unwrap()), &format!("should be {}", Digest::of(&layers()[0])));
}

#[test]
fn bombs_stop_at_the_limit() {
    let files = TempDir::new().unwrap();
    let bomb = |name| save(&files, &zstd(&tar_of(&[(name, &vec![0; 9 << 20])])));
    assert_fails(open(&bomb("blobs/zeros")), "more than the limit");
    assert_fails(tars(&open(&bomb("usr/zeros")).unwrap()), "more than the limit");
}

#[test]
fn no_name_in_a_manifest_leads_out_of_the_folder() {
    let files = TempDir::new().unwrap();
    let (outside, folder) = (save(&files, &layers()[0]), files.path().join("saved"));
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), TestImage::new(vec![layers()[0].clone()], Value::Null).config)
        .unwrap();
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    for name in [Path::new("..").join(outside.file_name().unwrap()), outside, "link".into()] {
        fs::write(
            folder.join("manifest.json"),
            json!([{"Config": "config.json", "Layers": [name]}]).to_string(),
        )
        .unwrap();
        assert_fails(open(&folder), "is missing");
    }
}
