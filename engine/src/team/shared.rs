//! A fleet's documents, which live in the bucket, encrypted. Every daemon has a copy in RAM.
//!
//! A writer tells its peers before its caller hears that it is done. One that was out of reach finds the change within
//! seconds, by a mark that every write moves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forkling_bucket::Error::{Changed, Missing};
use forkling_bucket::{Bucket, Listed, Version};
use parking_lot::Mutex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::cluster::{Fleet, Question, REQUESTS};
use crate::util::{random_bytes, random_name, try_on_threads, uptime};

const FOLDER: &str = "team";
const MARK: &str = "team-changed";
/// A document that says nothing, and shows whether a daemon has the fleet's secret.
const PROOF: &str = "fleet";
/// The first byte of each object.
const FORMAT: u8 = 1;
const MAX_DOCUMENT: u64 = 4 << 20;
/// A writer can crash before it moves the mark.
const LIST_EVERY: Duration = Duration::from_secs(60);

/// Hears a document's key, and its JSON or its removal.
type Listener = Box<dyn Fn(&str, Option<&str>) + Send + Sync>;

#[derive(Serialize, Deserialize)]
struct Document {
    kind: String,
    key: String,
    json: String,
}

pub(crate) struct SharedDocuments {
    bucket: Arc<Bucket>,
    pub fleet: Arc<Fleet>,
    cipher: LessSafeKey,
    /// Locked during each read and write of the bucket.
    copy: Mutex<Copy>,
}

#[derive(Default)]
struct Copy {
    /// By the names of their objects.
    documents: HashMap<String, (Version, Document)>,
    /// The mark at the last listing, and when that began.
    listed: Option<(Option<Version>, Duration)>,
    listeners: HashMap<&'static str, Listener>,
}

fn name_of(kind: &str, key: &str) -> String {
    format!("{kind}/{}", &blake3::hash(key.as_bytes()).to_hex()[..32])
}

impl Copy {
    fn set(&mut self, name: &str, found: Option<(Version, Document)>) {
        let old = self.documents.remove(name);
        if let Some((_, Document { kind, key, .. })) = found.as_ref().or(old.as_ref())
            && let Some(listener) = self.listeners.get(kind.as_str())
        {
            listener(key, found.as_ref().map(|(_, document)| document.json.as_str()));
        }
        self.documents.extend(found.map(|found| (name.to_owned(), found)));
    }
}

impl SharedDocuments {
    pub fn open(bucket: Arc<Bucket>, fleet: Arc<Fleet>) -> Result<Arc<Self>> {
        let key = blake3::derive_key("forkling 2027 shared documents", fleet.config.secret.as_bytes());
        let cipher = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("it has 256 bits"));
        let shared = Self { bucket, fleet, cipher, copy: Mutex::default() };
        let name = name_of(PROOF, "");
        let proof = Document { kind: PROOF.into(), key: String::new(), json: "null".into() };
        match shared.bucket.swap(&format!("{FOLDER}/{name}"), None, shared.encrypt(&name, &proof)) {
            Ok(_) | Err(Changed(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let store = shared.bucket.url("");
        let is_own = shared.read(&name)?.is_some();
        ensure!(
            is_own,
            invalid!(
                "the fleet in {store} has another secret; give every daemon the same --fleet-secret-file"
            )
        );
        shared.sync().map(|()| shared.into())
    }

    /// The object's name is authenticated too, so that no document can stand in for another.
    fn encrypt(&self, name: &str, document: &Document) -> Vec<u8> {
        let nonce = random_bytes::<NONCE_LEN>();
        let mut sealed = serde_json::to_vec(document).expect("plain data always encodes");
        let done = self.cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut sealed,
        );
        done.expect("it is far below the cipher's limit");
        [&[FORMAT], &nonce[..], &sealed].concat()
    }

    /// Gives nothing for one that is gone, or that does not decrypt.
    fn read(&self, name: &str) -> Result<Option<(Version, Document)>> {
        let object = format!("{FOLDER}/{name}");
        let Some((mut bytes, version)) = self.bucket.get(&object, MAX_DOCUMENT)? else { return Ok(None) };
        let mut decrypt = || {
            let ([FORMAT], rest) = bytes.split_first_chunk_mut()? else { return None };
            let (nonce, sealed) = rest.split_first_chunk_mut()?;
            let plain =
                self.cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), sealed);
            serde_json::from_slice(plain.ok()?).ok()
        };
        let document = decrypt();
        if document.is_none() {
            tracing::warn!(
                "{} is damaged, of a newer format, or has another secret",
                self.bucket.url(&object)
            );
        }
        Ok(document.map(|document| (version, document)))
    }

    /// Gives `listener` all of one kind now, and each change later.
    pub fn listen(&self, kind: &'static str, listener: impl Fn(&str, Option<&str>) + Send + Sync + 'static) {
        let mut copy = self.copy.lock();
        for (_, document) in copy.documents.values().filter(|(_, document)| document.kind == kind) {
            listener(&document.key, Some(&document.json));
        }
        copy.listeners.insert(kind, Box::new(listener));
    }

    pub fn get(&self, kind: &str, key: &str) -> Option<String> {
        self.copy.lock().documents.get(&name_of(kind, key)).map(|(_, document)| document.json.clone())
    }

    /// The present version of each document of one kind, by its key.
    pub fn versions(&self, kind: &str) -> HashMap<String, Version> {
        let copy = self.copy.lock();
        let own = copy.documents.values().filter(|(_, document)| document.kind == kind);
        own.map(|(version, document)| (document.key.clone(), version.clone())).collect()
    }

    /// Reads what other daemons have changed.
    pub fn sync(&self) -> Result<()> {
        let mut copy = self.copy.lock();
        let (began, mark) = (uptime(), self.bucket.get(MARK, 1 << 10)?.map(|(_, version)| version));
        if copy.listed.as_ref().is_some_and(|(seen, then)| *seen == mark && began - *then < LIST_EVERY) {
            return Ok(());
        }
        let listed = self.bucket.list(FOLDER)?;
        let versions: HashMap<_, _> =
            listed.into_iter().map(|Listed { name, version, .. }| (name, version)).collect();
        let has_changed =
            |name: &&String| versions.get(*name) != copy.documents.get(*name).map(|(version, _)| version);
        let gone = copy.documents.keys().filter(|name| !versions.contains_key(*name));
        let changed = Vec::from_iter(versions.keys().filter(has_changed).chain(gone).cloned());
        let found = try_on_threads(REQUESTS, &changed, |name| self.read(name))?;
        changed.iter().zip(found).for_each(|(name, found)| copy.set(name, found));
        copy.listed = Some((mark, began));
        Ok(())
    }

    /// Replaces the document if it is still at `expected`, or with `None` removes it. Its listener hears of that too.
    pub fn put(&self, kind: &str, key: &str, expected: Option<&str>, json: Option<String>) -> Result<()> {
        let mut copy = self.copy.lock();
        let name = name_of(kind, key);
        let object = format!("{FOLDER}/{name}");
        let written = match json.map(|json| Document { kind: kind.into(), key: key.into(), json }) {
            None => self.bucket.delete(&object).map(|()| None)?,
            Some(document) => {
                match self.bucket.swap(&object, expected, self.encrypt(&name, &document)) {
                    Ok(version) => Some((version, document)),
                    // It may have been this very write, whose answer was lost and whose retry was refused.
                    Err(Changed(_) | Missing(_)) => {
                        let own = self.read(&name)?.filter(|(_, found)| found.json == document.json);
                        Some(own.ok_or_else(|| {
                            conflict!("another daemon has just changed that {kind}; try again")
                        })?)
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        };
        copy.set(&name, written);
        drop(copy);
        self.bucket.put_transient(MARK, random_name().into())?;
        self.fleet.ask_all::<()>(&Question::ReadDocuments);
        Ok(())
    }
}
