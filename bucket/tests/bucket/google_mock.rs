//! One bucket behind the XML interface of Google Cloud Storage, written from Google's reference.
//!
//! Google's own test server can neither list nor delete through that interface.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use axum::body::Body;
use forkling_bucket::{Address, Bucket};
use parking_lot::Mutex;

use crate::mock::{Request, Response, answer, between, header, pairs, serve};

const PAGE: usize = 3;

pub struct Google {
    pub endpoint: String,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub is_versioned: bool,
    /// How many more writes are refused for coming too soon after another.
    pub throttled: u32,
    /// Of the last request.
    pub authorization: String,
    pub noncurrent: Vec<(String, u64)>,
    live: BTreeMap<String, (u64, Vec<u8>)>,
    parts: BTreeMap<u32, Vec<u8>>,
    writes: u64,
}

impl Google {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let own = state.clone();
        Self { endpoint: serve(move |request| own.lock().handle(request)), state }
    }

    pub fn address(&self) -> Address {
        crate::address(
            "gs://forkling/team",
            &[("GOOGLE_BASE_URL", &self.endpoint), ("GOOGLE_BEARER_TOKEN", "token")],
        )
    }

    pub fn bucket(&self) -> Bucket {
        Bucket::new(self.address()).unwrap()
    }
}

fn error(status: u16, code: &str) -> Response {
    answer(status, format!("<Error><Code>{code}</Code></Error>"))
}

/// As Google's does, it depends on the contents alone.
fn entity_tag(bytes: &[u8]) -> String {
    format!("\"{:x}\"", BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes))
}

impl State {
    fn handle(&mut self, request: Request) -> Response {
        self.authorization = header(&request, "authorization").to_owned();
        let path = pairs(&format!("path={}", &request.uri().path()[1..])).remove("path").unwrap();
        let (bucket, key) = path.split_once('/').unwrap_or((&path, ""));
        let query = pairs(request.uri().query().unwrap_or_default());
        let get = |name: &str| query.get(name).map_or("", String::as_str);
        if !self.authorization.starts_with("Bearer ") {
            return error(401, "AuthenticationRequired");
        }
        if bucket != "forkling" {
            return error(404, "NoSuchBucket");
        }
        match request.method().as_str() {
            "GET" if key.is_empty() => {
                self.list(get("prefix"), get("start-after").max(get("continuation-token")))
            }
            "GET" => self.read(key, header(&request, "range")),
            "PUT" if query.contains_key("uploadId") => {
                self.parts.insert(get("partNumber").parse().unwrap(), request.body().clone());
                http::Response::builder()
                    .header("etag", entity_tag(request.body()))
                    .body(Body::empty())
                    .unwrap()
            }
            "PUT" => self.write(key, header(&request, "x-goog-if-generation-match"), request.body().clone()),
            "POST" if query.contains_key("uploads") => answer(
                200,
                "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>",
            ),
            "POST" => {
                let whole = Vec::from_iter(std::mem::take(&mut self.parts).into_values()).concat();
                let result =
                    "<CompleteMultipartUploadResult><ETag>\"1\"</ETag></CompleteMultipartUploadResult>";
                self.write(key, "", whole).map(|_| result.into())
            }
            "DELETE" => self.delete(key, get("generation").parse().ok()),
            _ => error(405, "MethodNotAllowed"),
        }
    }

    fn list(&self, prefix: &str, after: &str) -> Response {
        let found = self.live.iter().filter(|(key, _)| key.starts_with(prefix) && key.as_str() > after);
        let found = Vec::from_iter(found);
        let mut listing = String::new();
        if found.len() > PAGE {
            listing += &format!("<NextContinuationToken>{}</NextContinuationToken>", found[PAGE - 1].0);
        }
        for (key, (generation, bytes)) in found.into_iter().take(PAGE) {
            listing += &format!(
                "<Contents><Key>{key}</Key><Generation>{generation}</Generation><MetaGeneration>1</MetaGeneration>\
                 <LastModified>2026-01-01T00:00:00.123Z</LastModified><ETag>{}</ETag><Size>{}</Size></Contents>",
                entity_tag(bytes),
                bytes.len()
            );
        }
        answer(
            200,
            format!(
                "<ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>{listing}</ListBucketResult>"
            ),
        )
    }

    fn head(&self, key: &str) -> http::response::Builder {
        let (generation, bytes) = &self.live[key];
        http::Response::builder().header("x-goog-generation", *generation).header("etag", entity_tag(bytes))
    }

    fn read(&self, key: &str, range: &str) -> Response {
        let Some((_, bytes)) = self.live.get(key) else { return error(404, "NoSuchKey") };
        let head = self.head(key).header("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT");
        let Some((_, last)) = range.split_once('-') else { return head.body(bytes.clone().into()).unwrap() };
        let first: usize = between(range, "=", "-").parse().unwrap();
        let last = last.parse::<usize>().unwrap().min(bytes.len() - 1);
        let head = head.status(206).header("content-range", format!("bytes {first}-{last}/{}", bytes.len()));
        head.body(bytes[first..=last].to_vec().into()).unwrap()
    }

    fn write(&mut self, key: &str, condition: &str, bytes: Vec<u8>) -> Response {
        if self.throttled > 0 {
            self.throttled -= 1;
            return error(429, "SlowDown");
        }
        let present = self.live.get(key).map_or(0, |(generation, _)| *generation);
        match condition.parse::<u64>() {
            Ok(expected) if expected != present => return error(412, "PreconditionFailed"),
            Err(_) if !condition.is_empty() => return error(400, "InvalidArgument"),
            _ => {}
        }
        self.retire(key);
        self.writes += 1;
        self.live.insert(key.to_owned(), (1_767_225_600_000_000 + self.writes, bytes));
        self.head(key).body(Body::empty()).unwrap()
    }

    fn retire(&mut self, key: &str) -> bool {
        let Some((generation, _)) = self.live.remove(key) else { return false };
        if self.is_versioned {
            self.noncurrent.push((key.to_owned(), generation));
        }
        true
    }

    fn delete(&mut self, key: &str, generation: Option<u64>) -> Response {
        let is_found = match generation {
            None => self.retire(key),
            Some(wanted) if self.live.get(key).is_some_and(|(live, _)| *live == wanted) => {
                self.live.remove(key).is_some()
            }
            Some(wanted) => self.noncurrent.extract_if(.., |old| old.0 == key && old.1 == wanted).count() > 0,
        };
        if is_found { answer(204, "") } else { error(404, "NoSuchKey") }
    }
}
