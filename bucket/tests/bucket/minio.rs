//! A MinIO server with one bucket, and the requests of its administrator.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use forkling_bucket::{Address, Bucket};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpConnector, ReqwestConnector};
use tempfile::TempDir;

const INSTALLED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/minio/bin/minio");
pub const USER: &str = "forkling";

pub struct Minio {
    pub endpoint: String,
    pub password: String,
    process: Child,
    _data: TempDir,
}

impl Minio {
    pub fn start() -> Self {
        let data = tempfile::Builder::new().rand_bytes(16).tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::create_dir_all(data.path().join("drive/forkling")).unwrap();
        let password = data.path().file_name().unwrap().to_str().unwrap().to_owned();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(if Path::new(INSTALLED).exists() { INSTALLED } else { "minio" });
        command.args(["server", "--quiet", "--address", &address]).arg(data.path().join("drive"));
        command.env_clear().env("HOME", data.path());
        command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", &password)]);
        // Or it would ask its makers for news.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_CALLHOME_ENABLE", "off"), ("MINIO_BROWSER", "off")]);
        let process =
            command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("MinIO is installed");
        let server = Self { endpoint: format!("http://{address}"), password, process, _data: data };
        crate::eventually("MinIO answered", || server.ask("GET", "/forkling?versioning", "").is_ok());
        server
    }

    pub fn address(&self) -> Address {
        let variables = [
            ("AWS_ENDPOINT_URL", self.endpoint.as_str()),
            ("AWS_ACCESS_KEY_ID", USER),
            ("AWS_SECRET_ACCESS_KEY", &self.password),
        ];
        crate::address("s3://forkling/team", &variables)
    }

    pub fn bucket(&self) -> Bucket {
        Bucket::new(self.address()).unwrap()
    }

    /// `Enabled` or `Suspended`.
    pub fn set_versioning(&self, status: &str) {
        let body = format!("<VersioningConfiguration><Status>{status}</Status></VersioningConfiguration>");
        self.ask("PUT", "/forkling?versioning", &body).unwrap();
    }

    /// How many versions the bucket holds, and how many delete markers.
    pub fn versions(&self) -> [usize; 2] {
        let listing = self.ask("GET", "/forkling?versions", "").unwrap();
        ["<Version>", "<DeleteMarker>"].map(|tag| listing.matches(tag).count())
    }

    /// Sends a signed request. A form goes to the security token service.
    pub fn ask(&self, method: &str, target: &str, body: &str) -> Result<String, String> {
        #[allow(deprecated, reason = "the provider that replaces it takes minutes to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let is_form = body.starts_with("Action=");
        let request = http::Request::builder().method(method).uri(format!("{}{target}", self.endpoint));
        let kind = if is_form { "application/x-www-form-urlencoded" } else { "application/xml" };
        let request = request.header("content-type", kind).header("content-length", body.len());
        let mut request = request.body(body.to_owned().into()).unwrap();
        let keys = AwsCredential { key_id: USER.into(), secret_key: self.password.clone(), token: None };
        let service = if is_form { "sts" } else { "s3" };
        AwsAuthorizer::new(&keys, service, "us-east-1").try_authorize(&mut request, None).unwrap();
        let client =
            ReqwestConnector::default().connect(&ClientOptions::new().with_allow_http(true)).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let response = client.execute(request).await.map_err(|error| error.to_string())?;
            let is_success = response.status().is_success();
            let text = String::from_utf8(response.into_body().bytes().await.unwrap().into()).unwrap();
            if is_success { Ok(text) } else { Err(text) }
        })
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
