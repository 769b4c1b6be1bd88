//! What ties a home to one bucket, and the terms that all daemons on that bucket keep to.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};

use forkling_bucket::Bucket;
use serde::{Deserialize, Serialize};

use super::entry::{FEED_VERSION, VERSION, decode, encode};
use crate::util::random_name;
use crate::{Error, Home, Result};

const TERMS: &str = "forkling.json";

/// Written by the first daemon. Only its version changes.
#[derive(Serialize, Deserialize)]
pub(super) struct Terms {
    version: u32,
    id: String,
    pub lease_seconds: u32,
    pub grace_seconds: u32,
}

impl Terms {
    fn of(bucket: &Bucket) -> Result<Option<Self>> {
        let Some((bytes, _)) = bucket.get(TERMS, 1 << 20)? else { return Ok(None) };
        let terms: Self = decode(&bytes, &bucket.url(TERMS))?;
        // A store tells the time in whole seconds, and the margins are a third of these.
        let shortest = terms.lease_seconds.min(terms.grace_seconds);
        ensure!(shortest >= 6, invalid!("{} must allow at least 6 seconds for each time", bucket.url(TERMS)));
        Ok(Some(terms))
    }

    /// Brings a bucket of an older format up to date, after which no older daemon starts on it.
    pub fn migrate(bucket: &Bucket, claim_names: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(terms) = Self::of(bucket)?.filter(|terms| terms.version < FEED_VERSION) else {
            return Ok(());
        };
        claim_names()?;
        Ok(bucket.put(TERMS, encode(&Self { version: FEED_VERSION, ..terms }).into()).map(drop)?)
    }

    fn create(bucket: &Bucket) -> Result<Self> {
        let terms = Self { version: FEED_VERSION, id: random_name(), lease_seconds: 30, grace_seconds: 3600 };
        let written = bucket.swap(TERMS, None, encode(&terms).into());
        // Another daemon may have been first.
        Self::of(bucket)?.map_or_else(|| Ok(written.map(|_| terms)?), Ok)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Membership {
    version: u32,
    url: String,
    /// The id in the bucket's terms, which stays the same if its objects are moved elsewhere.
    bucket: String,
    daemon: String,
}

impl Membership {
    fn of(home: &Home) -> Result<Option<Self>> {
        let path = home.membership();
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => decode(&read.map_err(Error::on_file("read", &path))?, &path.to_string_lossy()).map(Some),
        }
    }

    /// A home that has had a store may lack layers, and must not run what another daemon is running.
    pub fn check_none(home: &Home) -> Result<()> {
        Self::of(home)?.map_or(Ok(()), |Self { url, .. }| {
            Err(invalid!("{} keeps its sandboxes in {url}; use `forkling serve --store {url}`, or put `store = \"{url}\"` in its config.toml",
                home.path().display()))
        })
    }

    /// Returns the home's name in the bucket, and the bucket's terms.
    pub(super) fn join(home: &Home, bucket: &Bucket) -> Result<(String, Terms)> {
        bucket.check_conditional_writes(&format!("checks/{}", random_name()))?;
        let terms = match (Self::of(home)?, Terms::of(bucket)?) {
            (Some(member), Some(terms)) if member.bucket == terms.id => return Ok((member.daemon, terms)),
            // To this home it would look as if all its sandboxes had been removed.
            (Some(Self { url, .. }), _) => {
                return Err(invalid!(
                    "{} belongs to the store that was at {url}, and {} is another or has been emptied; use a new home for it",
                    home.path().display(),
                    bucket.url("").trim_end_matches('/'),
                ));
            }
            (None, found) => found.map_or_else(|| Terms::create(bucket), Ok)?,
        };
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = String::from_iter(host.chars().take_while(|c| c.is_ascii_alphanumeric() || *c == '-'));
        let daemon = format!("{}-{}", if host.is_empty() { "daemon" } else { &host }, random_name());
        let url = bucket.url("").trim_end_matches('/').to_owned();
        let member = Self { version: VERSION, url, bucket: terms.id.clone(), daemon };
        let path = home.membership();
        let unfinished = home.membership().with_added_extension("tmp");
        File::create(&unfinished)
            .and_then(|mut file| file.write_all(encode(&member).as_bytes()).and_then(|()| file.sync_all()))
            .and_then(|()| fs::rename(&unfinished, &path))
            .and_then(|()| File::open(home.path())?.sync_all())
            .map_err(Error::on_file("write", &path))?;
        Ok((member.daemon, terms))
    }
}
