//! Tiny images, and Debian's docker-registry on loopback to push them to.
#![allow(dead_code)] // Each test program uses a part.

pub mod server;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use forkling_sources::Digest;
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub const USERNAME: &str = "ann";
pub const PASSWORD: &str = "open:sesame";
const HTPASSWD: &str = "ann:$2b$04$f/nY.ad9y7Ig6W2OoPRU2eGP2SgHIJG/95R84u1C49loKj7bsZXx.\n";

/// Pipes bytes through a program, which must succeed.
pub fn filter(argv: &[&str], input: &[u8]) -> Vec<u8> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input).unwrap();
    let output = Command::new(argv[0]).args(&argv[1..]).stdin(file.reopen().unwrap()).output().unwrap();
    assert!(output.status.success(), "{argv:?}: {output:?}");
    output.stdout
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    filter(&["gzip", "-1n"], bytes)
}

/// A tar of files with their contents. A name may also be `folder/` or `link -> target`.
pub fn tar_of(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(name, contents) in files {
        let mut header = Header::new_gnu();
        header.set_mode(if name == "tmp/" { 0o1777 } else { 0o755 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(contents.len() as u64);
        if let Some((name, target)) = name.split_once(" -> ") {
            header.set_entry_type(EntryType::Symlink);
            tar.append_link(&mut header, name, target).unwrap();
        } else {
            header.set_entry_type(if name.ends_with('/') {
                EntryType::Directory
            } else {
                EntryType::Regular
            });
            tar.append_data(&mut header, name, contents).unwrap();
        }
    }
    tar.into_inner().unwrap()
}

/// A system with neither glibc, Bash, Python nor accounts: Debian's busybox-static, and /tmp.
pub fn busybox_layer() -> Vec<u8> {
    let program = fs::read("/bin/busybox").expect("install busybox-static");
    let names = String::from_utf8(filter(&["/bin/busybox", "--list"], b"")).unwrap();
    let links = names.lines().filter(|name| *name != "busybox").map(|name| format!("bin/{name} -> busybox"));
    let links: Vec<_> = links.collect();
    let mut files = vec![("tmp/", &b""[..]), ("bin/busybox", &program)];
    files.extend(links.iter().map(|link| (link.as_str(), &b""[..])));
    tar_of(&files)
}

#[derive(Clone)]
pub struct TestImage {
    pub config: Vec<u8>,
    /// As stored: gzipped, unless a test puts others here.
    pub blobs: Vec<Vec<u8>>,
    /// Docker's media types rather than OCI's.
    pub docker: bool,
}

impl TestImage {
    /// `layers` are plain tars, and `config` is such as `{"Env": ["A=1"], "User": "7"}`.
    pub fn new(layers: Vec<Vec<u8>>, config: Value) -> Self {
        let diff_ids: Vec<_> = layers.iter().map(|layer| Digest::of(layer)).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config = json!({"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs});
        Self {
            config: config.to_string().into(),
            blobs: layers.iter().map(|layer| gzip(layer)).collect(),
            docker: false,
        }
    }

    pub fn manifest(&self) -> Value {
        let [manifest, config, layer] = match self.docker {
            true => [
                "docker.distribution.manifest.v2+json",
                "docker.container.image.v1+json",
                "docker.image.rootfs.diff.tar.gzip",
            ],
            false => {
                ["oci.image.manifest.v1+json", "oci.image.config.v1+json", "oci.image.layer.v1.tar+gzip"]
            }
        }
        .map(|kind| format!("application/vnd.{kind}"));
        let layers: Vec<_> = self.blobs.iter().map(|blob| descriptor(&layer, blob)).collect();
        json!({"schemaVersion": 2, "mediaType": manifest, "config": descriptor(&config, &self.config), "layers": layers})
    }

    /// Its entry in an index.
    pub fn entry(&self) -> Value {
        let manifest = self.manifest();
        descriptor(manifest["mediaType"].as_str().unwrap(), manifest.to_string().as_bytes())
    }

    /// Writes an OCI layout whose index lists this image alone.
    pub fn write_layout(&self, folder: &Path) {
        let blobs = folder.join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        for blob in self.blobs.iter().chain([&self.config, &self.manifest().to_string().into()]) {
            fs::write(blobs.join(Digest::of(blob).hex()), blob).unwrap();
        }
        fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
        fs::write(folder.join("index.json"), index(&[self.entry()]).to_string()).unwrap();
    }
}

pub fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": Digest::of(bytes), "size": bytes.len()})
}

pub fn index(entries: &[Value]) -> Value {
    json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": entries})
}

/// Ends when it is dropped.
pub struct Registry {
    /// `127.0.0.1:PORT`
    pub host: String,
    pub folder: TempDir,
    scheme: &'static str,
    server: Child,
}

impl Registry {
    /// With `auth`, it admits only [`USERNAME`] with [`PASSWORD`].
    pub fn start(auth: bool) -> Self {
        Self::start_with(auth, None)
    }

    /// With `tls`, a folder that holds cert.pem and key.pem, it speaks HTTPS.
    pub fn start_with(auth: bool, tls: Option<&Path>) -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut config = json!({"version": "0.1", "http": {"addr": host}, "storage": {"filesystem": {"rootdirectory": path("data")}}});
        if auth {
            fs::write(path("htpasswd"), HTPASSWD).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path("htpasswd")}});
        }
        if let Some(tls) = tls {
            config["http"]["tls"] = json!({"certificate": tls.join("cert.pem"), "key": tls.join("key.pem")});
        }
        fs::write(path("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path("config.yml")).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut server = command.spawn().expect("install docker-registry");
        let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map_while(Result::ok);
        let registry = Self { host, folder, scheme: if tls.is_some() { "https" } else { "http" }, server };
        assert!(log.any(|line| eprint_unless_ready(&line)), "the registry did not start");
        std::thread::spawn(|| log.count());
        registry
    }

    /// Returns the image's reference.
    pub fn push(&self, name: &str, tag: &str, image: &TestImage) -> String {
        for blob in image.blobs.iter().chain([&image.config]) {
            let upload =
                self.send("POST", &self.url(name, "blobs/uploads/"), "application/octet-stream", b"");
            self.send(
                "PUT",
                &format!("{upload}&digest={}", Digest::of(blob)),
                "application/octet-stream",
                blob,
            );
        }
        self.push_manifest(name, tag, &image.manifest())
    }

    /// Also for an index, whose images must have been pushed.
    pub fn push_manifest(&self, name: &str, tag: &str, manifest: &Value) -> String {
        let (url, media_type) =
            (self.url(name, &format!("manifests/{tag}")), manifest["mediaType"].as_str().unwrap());
        self.send("PUT", &url, media_type, manifest.to_string().as_bytes());
        format!("{}/{name}:{tag}", self.host)
    }

    fn url(&self, name: &str, path: &str) -> String {
        format!("{}://{}/v2/{name}/{path}", self.scheme, self.host)
    }

    /// Returns the answer's location.
    fn send(&self, method: &str, url: &str, media_type: &str, body: &[u8]) -> String {
        let (user, header) = (format!("{USERNAME}:{PASSWORD}"), format!("content-type: {media_type}"));
        let options = ["curl", "-sSk", "--fail-with-body", "--noproxy", "*", "--data-binary", "@-"];
        let request = ["-w", "%header{location}", "-u", &user, "-H", &header, "-X", method, url];
        String::from_utf8(filter(&[&options[..], &request].concat(), body)).unwrap()
    }
}

fn eprint_unless_ready(line: &str) -> bool {
    let is_ready = line.contains("listening on");
    if !is_ready {
        eprintln!("{line}");
    }
    is_ready
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
