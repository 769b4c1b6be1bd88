//! Small HTTP servers on loopback, and a home folder, for the tests of credentials.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use axum::body::Body;
use forkling_bucket::{Address, Bucket};
use parking_lot::Mutex;
use tempfile::TempDir;

pub type Request = http::Request<Vec<u8>>;
pub type Response = http::Response<Body>;

/// Serves for as long as the test program lives. Returns its URL.
pub fn serve(handle: impl Fn(Request) -> Response + Send + Sync + 'static) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let handle = Arc::new(handle);
    let router = axum::Router::new().fallback(async move |request: http::Request<Body>| {
        let (head, body) = request.into_parts();
        handle(Request::from_parts(head, axum::body::to_bytes(body, usize::MAX).await.unwrap().into()))
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    thread::spawn(move || {
        runtime.block_on(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await })
    });
    url
}

pub fn answer(status: u16, body: impl Into<Body>) -> Response {
    http::Response::builder().status(status).body(body.into()).unwrap()
}

pub fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

/// Decodes a query or a form.
pub fn pairs(text: &str) -> HashMap<String, String> {
    reqwest::Url::parse(&format!("x:?{text}")).unwrap().query_pairs().into_owned().collect()
}

pub fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).unwrap().1.split_once(end).unwrap().0
}

pub fn in_seconds(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(seconds)).to_string()
}

/// As a container's service, the machine's service and a `credential_process` give them.
pub fn keys_as_json(id: &str, seconds: u64) -> String {
    serde_json::json!({
        "Version": 1, "Code": "Success", "AccessKeyId": id, "SecretAccessKey": "secret",
        "Token": "token", "SessionToken": "token", "Expiration": in_seconds(seconds),
    })
    .to_string()
}

/// A user's machine: a home folder, a role, and a store that takes any write.
pub struct Machine {
    pub home: TempDir,
    /// Its entity tags say who wrote, as `KEY/REGION`.
    pub store: String,
    role: String,
    pub was_role_asked: Arc<Mutex<bool>>,
}

impl Machine {
    pub fn new() -> Self {
        let store = serve(|request| {
            let scope =
                Vec::from_iter(between(header(&request, "authorization"), "Credential=", ",").split('/'));
            let writer = format!("{}/{}", scope[0], scope[2]);
            http::Response::builder().header("etag", writer).body(Body::empty()).unwrap()
        });
        let was_role_asked = Arc::<Mutex<bool>>::default();
        let asked = was_role_asked.clone();
        let role = serve(move |request| {
            *asked.lock() = true;
            let body = match request.uri().path() {
                "/latest/api/token" => "session".to_owned(),
                "/latest/meta-data/iam/security-credentials/" => "role".to_owned(),
                _ => keys_as_json("MACHINE", 3600),
            };
            http::Response::builder()
                .header("x-aws-ec2-metadata-token-ttl-seconds", 600)
                .body(body.into())
                .unwrap()
        });
        Self { home: tempfile::tempdir().unwrap(), store, role, was_role_asked }
    }

    /// Writes a file in the home folder, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let draft = path.with_extension("draft");
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).unwrap();
        path.display().to_string()
    }

    pub fn address(&self, variables: &[(&str, &str)]) -> Address {
        let own = [
            ("HOME", self.home.path().to_str().unwrap()),
            ("AWS_ENDPOINT_URL_S3", &self.store),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.role),
        ];
        crate::address("s3://forkling", &[&own, variables].concat())
    }

    /// Whom the store sees, as `KEY/REGION`.
    #[track_caller]
    pub fn writer(&self, variables: &[(&str, &str)]) -> String {
        writer(&Bucket::new(self.address(variables)).unwrap())
    }

    #[track_caller]
    pub fn assert_refused(&self, variables: &[(&str, &str)], words: &str) {
        let message = crate::failure(self.address(variables));
        crate::assert_says(&message, words);
        assert!(!*self.was_role_asked.lock(), "it fell back on the machine's role");
    }
}

#[track_caller]
pub fn writer(bucket: &Bucket) -> String {
    bucket.put("key", Vec::new()).unwrap()
}
