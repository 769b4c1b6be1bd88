//! Fetches the URL of an ADD into a content folder.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use reqwest::Url;
use reqwest::header::LOCATION;

use super::retry::{patiently, refusal, retry_after};
use super::transport::{self, Body, MAX_REDIRECTS};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::image::content::Folder;
use crate::stream::limited;

/// One file to fetch.
pub struct Download<'a> {
    /// Its `http` or `https` address.
    pub url: &'a str,
    /// What its contents must be. Such a file is fetched only once.
    pub checksum: Option<Digest>,
    /// The most bytes that it may have.
    pub limit: u64,
    /// Whether the host of that name may be asked at that address. Each redirect is checked too.
    pub may_reach: &'a dyn Fn(&str, SocketAddr) -> bool,
}

impl Download<'_> {
    /// Returns the digest of the contents. It blocks.
    pub fn run(&self, folder: &Path) -> Result<Digest> {
        let content = Folder(folder);
        if let Some(digest) = self.checksum.filter(|digest| content.has(digest)) {
            return Ok(digest);
        }
        let body = patiently(&mut (), |()| true, |()| self.get())?;
        let digest = content.put(limited(body, self.limit, "the download"), self.checksum.as_ref())?;
        content.remember(self.url, &digest);
        Ok(digest)
    }

    /// What the URL gave last, for when its server is unavailable.
    pub fn last(&self, folder: &Path) -> Option<Digest> {
        let content = Folder(folder);
        content.recall(self.url).filter(|digest| self.checksum.is_none() && content.has(digest))
    }

    /// Where the contents are.
    pub fn path(folder: &Path, digest: &Digest) -> PathBuf {
        Folder(folder).blob_path(digest)
    }

    fn get(&self) -> Result<Body> {
        let malformed = |_| Error::Invalid("its address, or one that it refers to, is malformed".into());
        let mut url = Url::parse(self.url).map_err(malformed)?;
        for _ in 0..MAX_REDIRECTS {
            let client = transport::client_within(&url, self.may_reach)?;
            let response = transport::send(client.get(url.clone()), &url)?;
            let status = response.status();
            match response.headers().get(LOCATION).and_then(|location| location.to_str().ok()) {
                Some(location) if status.is_redirection() => url = url.join(location).map_err(malformed)?,
                _ if status.is_success() => return Ok(Body(response)),
                _ => {
                    return Err(refusal(
                        status,
                        retry_after(&response),
                        format!("{} answered {status}", url.authority()),
                    ));
                }
            }
        }
        bail!("its server redirects too often")
    }
}
