//! A blocking client for the few things that Forkling asks of S3. It knows nothing of what the objects mean.

mod address;

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

pub use address::Address;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use tokio::runtime::Runtime;

/// An object of up to this size goes in one request.
const PART: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;
/// For a listing, or a part with all its retries.
const PATIENCE: Duration = Duration::from_secs(180);

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0} is not in the store")]
    Missing(String),
    /// A conditional write found the object other than expected.
    #[error("{0} was changed by another daemon")]
    Changed(String),
    /// Trying again later may help.
    #[error("the store failed on {object}: {cause}")]
    Failed { object: String, cause: String },
}

/// The entity tag of one state of an object.
pub type Version = String;

pub struct Listed {
    /// From the folder that was listed.
    pub name: String,
    pub version: Version,
    /// By the store's clock, perhaps in whole seconds.
    pub written_at: SystemTime,
    pub size: u64,
}

/// Keys are relative to the address's prefix.
pub struct Bucket {
    address: Address,
    store: Arc<AmazonS3>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
    read_bytes: AtomicU64,
    written_bytes: AtomicU64,
}

impl Bucket {
    pub fn new(address: Address) -> Result<Self> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).thread_name("bucket").enable_all().build();
        let runtime = runtime.map_err(|error| Error::Invalid(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            store: address.connect()?.into(),
            address,
            runtime: Some(runtime),
            read_bytes: 0.into(),
            written_bytes: 0.into(),
        })
    }

    pub fn url(&self, key: &str) -> String {
        format!("{}/{key}", self.address.url())
    }

    /// The bytes of objects that have been read, and written.
    pub fn traffic(&self) -> [u64; 2] {
        [&self.read_bytes, &self.written_bytes].map(|count| count.load(Relaxed))
    }

    fn call<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        key: &str,
        patience: Duration,
        request: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> Result<T> {
        use object_store::Error::{AlreadyExists, NotFound, Precondition};
        std::thread::sleep(self.address.delay);
        let (request, (answer, answered)) =
            (request(self.store.clone(), self.address.path(key)), mpsc::channel());
        let task = self
            .runtime
            .as_ref()
            .expect("it is not being dropped")
            .spawn(async move { answer.send(request.await).ok() });
        let failed = |cause| Error::Failed { object: self.url(key), cause };
        match answered.recv_timeout(patience).inspect_err(|_| task.abort()) {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(NotFound { source, .. })) if source.to_string().contains("NoSuchBucket") => {
                Err(failed("there is no such bucket".into()))
            }
            Ok(Err(NotFound { .. })) => Err(Error::Missing(self.url(key))),
            Ok(Err(AlreadyExists { .. } | Precondition { .. })) => Err(Error::Changed(self.url(key))),
            Ok(Err(error)) => Err(failed(explain(&error))),
            Err(_) => Err(failed(format!("it did not answer within {patience:.0?}"))),
        }
    }

    /// The whole object, if there is one and it has at most `limit` bytes.
    pub fn get(&self, key: &str, limit: u64) -> Result<Option<(Vec<u8>, Version)>> {
        let found = self.call(key, patience(limit >> 4), async move |store, path| {
            let found = store.get(&path).await?;
            let version = found.meta.e_tag.clone().unwrap_or_default();
            Ok(if found.meta.size > limit { None } else { Some((Vec::from(found.bytes().await?), version)) })
        });
        match found {
            Err(Error::Missing(_)) => Ok(None),
            Ok(None) => Err(Error::Invalid(format!("{} is too large for what it should be", self.url(key)))),
            other => {
                other.inspect(|found| self.count_read(found.as_ref().map_or(0, |(bytes, _)| bytes.len())))
            }
        }
    }

    /// Fewer bytes come back if the object ends first.
    pub fn get_range(&self, key: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = self.call(key, patience(range.end - range.start), async move |store, path| {
            store.get_range(&path, range).await
        })?;
        self.count_read(bytes.len());
        Ok(bytes.into())
    }

    fn count_read(&self, bytes: usize) {
        self.read_bytes.fetch_add(bytes as u64, Relaxed);
    }

    fn put_with(&self, key: &str, bytes: Vec<u8>, mode: PutMode) -> Result<Version> {
        let len = bytes.len() as u64;
        let put = self.call(key, patience(len), async move |store, path| {
            store.put_opts(&path, bytes.into(), mode.into()).await
        })?;
        self.written_bytes.fetch_add(len, Relaxed);
        Ok(put.e_tag.unwrap_or_default())
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> Result<Version> {
        self.put_with(key, bytes, PutMode::Overwrite)
    }

    /// Writes only if the object is at `expected`, or without that, is absent. After any failure, even
    /// [`Error::Changed`], the write may have been made all the same: an answer can be lost, and a retry refused.
    pub fn swap(&self, key: &str, expected: Option<&str>, bytes: Vec<u8>) -> Result<Version> {
        let update =
            |version: &str| PutMode::Update(UpdateVersion { e_tag: Some(version.to_owned()), version: None });
        insist(|| self.put_with(key, bytes.clone(), expected.map_or(PutMode::Create, update)))
    }

    /// The object appears whole or not at all.
    pub fn upload(&self, key: &str, mut source: impl Read, len: u64) -> Result<()> {
        let size = PART.max(len.div_ceil(MAX_PARTS));
        let mut read = |offset: u64| {
            let mut part = vec![0; usize::try_from(size.min(len - offset)).expect("a 64-bit host")];
            let failed =
                |error| Error::Invalid(format!("cannot read the file for {}: {error}", self.url(key)));
            source.read_exact(&mut part).map(|()| part).map_err(failed)
        };
        if len <= size {
            return self.put(key, read(0)?).map(drop);
        }
        let mut upload = self.call(key, patience(0), async |store, path| store.put_multipart(&path).await)?;
        let offsets = Vec::from_iter((0..len.div_ceil(size)).map(|part| part * size));
        let sent = offsets.chunks(PARTS_AT_ONCE).try_for_each(|offsets| {
            let parts = offsets.iter().map(|offset| Ok(upload.put_part(read(*offset)?.into())));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            self.call(key, PATIENCE * 4, |_, _| {
                stream::iter(parts).buffered(PARTS_AT_ONCE).try_collect::<()>()
            })
        });
        if let Err(error) = sent {
            let _ = self.call(key, Duration::from_secs(2), async move |_, _| upload.abort().await);
            return Err(error);
        }
        self.call(key, PATIENCE, async move |_, _| upload.complete().await)?;
        self.written_bytes.fetch_add(len, Relaxed);
        Ok(())
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        match insist(|| self.call(key, patience(0), async |store, path| store.delete(&path).await)) {
            Err(Error::Missing(_)) => Ok(()),
            other => other,
        }
    }

    /// Every object under `folder`, at any depth.
    pub fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.list_within(folder, PATIENCE)
    }

    /// The same for a small folder, whose listing is not worth a long wait.
    pub fn list_quickly(&self, folder: &str) -> Result<Vec<Listed>> {
        self.list_within(folder, patience(0))
    }

    fn list_within(&self, folder: &str, patience: Duration) -> Result<Vec<Listed>> {
        self.call(folder, patience, async |store, path| {
            let listed = |object: object_store::ObjectMeta| Listed {
                name: object.location.as_ref().get(path.as_ref().len() + 1..).unwrap_or_default().to_owned(),
                version: object.e_tag.unwrap_or_default(),
                written_at: object.last_modified.into(),
                size: object.size,
            };
            store.list(Some(&path)).map_ok(listed).try_collect().await
        })
    }

    /// Some stores take the headers of a conditional write and ignore them. `key` is written and deleted.
    pub fn check_conditional_writes(&self, key: &str) -> Result<()> {
        let is_refused = |outcome| match outcome {
            Err(Error::Changed(_)) => Ok(true),
            other => other.map(|_| false),
        };
        let first = self.put(key, b"1".into())?;
        let honours = !is_refused(self.swap(key, Some(&first), b"2".into()))?
            && is_refused(self.swap(key, Some(&first), b"3".into()))?
            && is_refused(self.swap(key, None, b"4".into()))?;
        let deleted = self.delete(key);
        honours.then_some(()).ok_or_else(|| {
            Error::Invalid(format!(
                "{} does not honour conditional writes (If-Match and If-None-Match), so two daemons could run one sandbox",
                self.address.url()
            ))
        }).and(deleted)
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // A plain drop would wait, which is not allowed on another runtime's thread.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// For the requests that the client does not repeat when their connection breaks, as MinIO's do after each refusal.
fn insist<T>(request: impl Fn() -> Result<T>) -> Result<T> {
    let (start, mut pause) = (Instant::now(), address::FIRST_PAUSE);
    loop {
        match request() {
            Err(Error::Failed { .. }) if start.elapsed() + pause < address::RETRY_TIME => {
                std::thread::sleep(pause)
            }
            outcome => return outcome,
        }
        pause *= 2;
    }
}

/// For one request with all its retries, at 100 KiB/s.
fn patience(bytes: u64) -> Duration {
    (2 * address::RETRY_TIME + Duration::from_secs(bytes / (100 << 10))).min(PATIENCE)
}

/// The innermost cause, such as a refused connection, is the one that says what to do.
fn explain(error: &dyn std::error::Error) -> String {
    let text = error.to_string();
    let cause = std::iter::successors(error.source(), |cause| cause.source()).last().map(ToString::to_string);
    let text =
        cause.filter(|cause| !text.contains(cause)).map_or(text.clone(), |cause| format!("{text}: {cause}"));
    Vec::from_iter(text.trim_start_matches("Generic S3 error: ").split_whitespace()).join(" ")
}
