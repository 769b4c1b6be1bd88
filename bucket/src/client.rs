//! The requests. Each runs on a small tokio runtime while the caller blocks.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutResult};
use tokio::runtime::Runtime;

use crate::address::Address;
use crate::error::explain;
use crate::history::History;
use crate::store::{Store, Version};
use crate::transport::{FIRST_BACKOFF, RETRY_TIME};
use crate::{Error, Result};

/// An object of up to this size goes in one request.
const PART: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;
/// For a listing, or a part with all its retries.
const MAX_TIMEOUT: Duration = Duration::from_secs(180);

/// One object in a listing.
pub struct Listed {
    /// Its key, relative to the folder that was listed.
    pub name: String,
    /// Its present version, for [`Bucket::swap`].
    pub version: Version,
    /// By the store's clock, perhaps in whole seconds.
    pub written_at: SystemTime,
    /// Its length in bytes.
    pub size: u64,
}

/// A client for one bucket, which any number of threads may share. Keys are relative to the address's prefix.
pub struct Bucket {
    address: Address,
    store: Arc<Store>,
    history: Arc<History>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
    read_bytes: AtomicU64,
    written_bytes: AtomicU64,
}

impl Bucket {
    /// Checks the address's settings, reads the files that they name, and starts the client's threads.
    /// It makes no request.
    pub fn new(address: Address) -> Result<Self> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).thread_name("bucket").enable_all().build();
        let runtime = runtime.map_err(|error| Error::Invalid(format!("cannot start a thread: {error}")))?;
        let store = address.connect()?.into();
        Ok(Self {
            address,
            store,
            history: Arc::default(),
            runtime: Some(runtime),
            read_bytes: 0.into(),
            written_bytes: 0.into(),
        })
    }

    /// The URL of an object, for messages.
    pub fn url(&self, key: &str) -> String {
        format!("{}/{key}", self.address.url())
    }

    /// The bytes of objects that have been read, and written.
    pub fn traffic(&self) -> [u64; 2] {
        [&self.read_bytes, &self.written_bytes].map(|count| count.load(Relaxed))
    }

    /// How many HTTP requests have been sent to the store: `get`, `put`, `post`, `delete` and `list`, in that order.
    /// Every page, part and retry counts. Attempts that could not connect, and requests for credentials, do not.
    pub fn requests(&self) -> Vec<(&'static str, u64)> {
        self.store.http.counts()
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("it is not being dropped")
    }

    fn call<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        key: &str,
        timeout: Duration,
        request: impl FnOnce(Arc<Store>, Path) -> F,
    ) -> Result<T> {
        use object_store::Error::{AlreadyExists, NotFound, Precondition};
        std::thread::sleep(self.address.delay);
        let request = request(self.store.clone(), self.address.path(key));
        let (answer, answered) = mpsc::channel();
        let task = self.runtime().spawn(async move { answer.send(request.await).ok() });
        let failed = |cause| Error::Failed { object: self.url(key), cause };
        match answered.recv_timeout(timeout) {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(NotFound { source, .. })) if source.to_string().contains("NoSuchBucket") => {
                Err(failed("there is no such bucket".into()))
            }
            Ok(Err(NotFound { .. })) => Err(Error::Missing(self.url(key))),
            Ok(Err(AlreadyExists { .. } | Precondition { .. })) => Err(Error::Changed(self.url(key))),
            Ok(Err(error)) => Err(failed(explain(&error))),
            Err(_) => {
                task.abort();
                Err(failed(format!("it did not answer within {timeout:.0?}")))
            }
        }
    }

    /// The whole object, if there is one and it has at most `limit` bytes.
    pub fn get(&self, key: &str, limit: u64) -> Result<Option<(Vec<u8>, Version)>> {
        let found = self.call(key, timeout_for(limit >> 4), async move |store, path| {
            let found = store.objects.get(&path).await?;
            let version = store.versions.pick(found.meta.e_tag.clone(), found.meta.version.clone());
            Ok(if found.meta.size > limit { None } else { Some((Vec::from(found.bytes().await?), version)) })
        });
        match found {
            Err(Error::Missing(_)) => Ok(None),
            Ok(None) => Err(Error::Invalid(format!("{} is too large for what it should be", self.url(key)))),
            Ok(Some((bytes, version))) => {
                self.read_bytes.fetch_add(bytes.len() as u64, Relaxed);
                Ok(Some((bytes, version)))
            }
            Err(error) => Err(error),
        }
    }

    /// Reads part of an object. Fewer bytes come back if the object ends first.
    pub fn get_range(&self, key: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = self.call(key, timeout_for(range.end - range.start), async move |store, path| {
            store.objects.get_range(&path, range).await
        })?;
        self.read_bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok(bytes.into())
    }

    fn put_with(&self, key: &str, bytes: Vec<u8>, mode: PutMode) -> Result<PutResult> {
        let len = bytes.len() as u64;
        let put = self.call(key, timeout_for(len), async move |store, path| {
            store.objects.put_opts(&path, bytes.into(), mode.into()).await
        })?;
        self.written_bytes.fetch_add(len, Relaxed);
        Ok(put)
    }

    /// Writes an object in one request, whatever was there before.
    pub fn put(&self, key: &str, bytes: Vec<u8>) -> Result<Version> {
        let put = self.put_with(key, bytes, PutMode::Overwrite)?;
        Ok(self.store.version_of(put))
    }

    /// Like [`Self::put`], for an object that is rewritten often and whose history nobody wants. In a versioned
    /// bucket, the versions that this client wrote before are deleted in the background. If the store refuses
    /// that, it is logged once, and the write still succeeds.
    pub fn put_transient(&self, key: &str, bytes: Vec<u8>) -> Result<Version> {
        let path = self.address.path(key);
        let replaced = self.history.take(&path);
        match self.put_with(key, bytes, PutMode::Overwrite) {
            Ok(put) => {
                let replaced =
                    Vec::from_iter(replaced.into_iter().filter(|id| Some(id) != put.version.as_ref()));
                self.history.remember(&path, put.version.clone());
                self.runtime().spawn(self.history.clone().delete(self.store.clone(), path, replaced));
                Ok(self.store.version_of(put))
            }
            Err(error) => {
                self.history.remember(&path, replaced);
                Err(error)
            }
        }
    }

    /// Writes only if the object is at `expected`, or without that, is absent. After any failure, even
    /// [`Error::Changed`], the write may have been made all the same: an answer can be lost, and a retry refused.
    pub fn swap(&self, key: &str, expected: Option<&str>, bytes: Vec<u8>) -> Result<Version> {
        let mode = match expected.map(|version| self.store.versions.condition(version)) {
            None => PutMode::Create,
            Some(Some(condition)) => PutMode::Update(condition),
            Some(None) => return Err(Error::Changed(self.url(key))),
        };
        let put = with_retries(|| self.put_with(key, bytes.clone(), mode.clone()))?;
        Ok(self.store.version_of(put))
    }

    /// Writes `len` bytes from `source`, in parts if they are many. The object appears whole or not at all.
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
        let mut upload =
            self.call(key, timeout_for(0), async |store, path| store.objects.put_multipart(&path).await)?;
        let offsets = Vec::from_iter((0..len.div_ceil(size)).map(|part| part * size));
        let sent = offsets.chunks(PARTS_AT_ONCE).try_for_each(|offsets| {
            let parts = offsets.iter().map(|offset| Ok(upload.put_part(read(*offset)?.into())));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            self.call(key, MAX_TIMEOUT * 4, |_, _| {
                stream::iter(parts).buffered(PARTS_AT_ONCE).try_collect::<()>()
            })
        });
        if let Err(error) = sent {
            let _ = self.call(key, Duration::from_secs(2), async move |_, _| upload.abort().await);
            return Err(error);
        }
        self.call(key, MAX_TIMEOUT, async move |_, _| upload.complete().await)?;
        self.written_bytes.fetch_add(len, Relaxed);
        Ok(())
    }

    /// Removes an object. One that does not exist is no error. A versioned bucket keeps its versions, except those
    /// from this client's [`Self::put_transient`].
    pub fn delete(&self, key: &str) -> Result<()> {
        let replaced = self.history.take(&self.address.path(key));
        match with_retries(|| {
            self.call(key, timeout_for(0), async |store, path| store.objects.delete(&path).await)
        }) {
            Ok(()) | Err(Error::Missing(_)) => {}
            Err(error) => {
                self.history.remember(&self.address.path(key), replaced);
                return Err(error);
            }
        }
        if !replaced.is_empty() {
            // Not in the background, since the process may be about to end.
            let history = self.history.clone();
            let _ = self.call(key, Duration::from_secs(2), |store, path| {
                history.delete(store, path, replaced).map(Ok)
            });
        }
        Ok(())
    }

    /// Every object under `folder`, at any depth.
    pub fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.list_within(folder, "", MAX_TIMEOUT)
    }

    /// Like [`Self::list`] with a short timeout, for a small folder.
    pub fn list_quickly(&self, folder: &str) -> Result<Vec<Listed>> {
        self.list_after(folder, "")
    }

    /// Like [`Self::list_quickly`], but only the objects whose names sort after `after`.
    pub fn list_after(&self, folder: &str, after: &str) -> Result<Vec<Listed>> {
        self.list_within(folder, after, timeout_for(0))
    }

    fn list_within(&self, folder: &str, after: &str, timeout: Duration) -> Result<Vec<Listed>> {
        let offset = (!after.is_empty()).then(|| self.address.path(&format!("{folder}/{after}")));
        self.call(folder, timeout, async move |store, path| {
            let listed = |object: object_store::ObjectMeta| Listed {
                name: object.location.as_ref().get(path.as_ref().len() + 1..).unwrap_or_default().to_owned(),
                version: object.e_tag.unwrap_or_default(),
                written_at: object.last_modified.into(),
                size: object.size,
            };
            let objects = match &offset {
                Some(offset) => store.objects.list_with_offset(Some(&path), offset),
                None => store.objects.list(Some(&path)),
            };
            objects.map_ok(listed).try_collect().await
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
        if !honours {
            return Err(Error::Invalid(format!(
                "{} does not honour conditional writes (If-Match and If-None-Match), so two daemons could run one sandbox",
                self.address.url()
            )));
        }
        deleted
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // A plain drop would wait, which is not allowed on another runtime's thread.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// For the requests that the client does not repeat when their connection breaks, as MinIO's do after each refusal.
fn with_retries<T>(request: impl Fn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let mut backoff = FIRST_BACKOFF;
    loop {
        match request() {
            Err(Error::Failed { .. }) if start.elapsed() + backoff < RETRY_TIME => {
                std::thread::sleep(backoff)
            }
            outcome => return outcome,
        }
        backoff *= 2;
    }
}

/// For one request with all its retries, at 100 KiB/s.
fn timeout_for(bytes: u64) -> Duration {
    (2 * RETRY_TIME + Duration::from_secs(bytes / (100 << 10))).min(MAX_TIMEOUT)
}
