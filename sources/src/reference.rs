//! Names of images, with Docker's shorthand.

use std::str::FromStr;

use crate::digest::Digest;
use crate::error::{Error, Result};

pub const DOCKER_HUB: &str = "registry-1.docker.io";

#[derive(Debug, PartialEq, Eq)]
pub struct Reference {
    /// With its port, if it has one.
    pub host: String,
    pub repository: String,
    pub tag: String,
    /// Overrides the tag.
    pub digest: Option<Digest>,
}

/// Docker Hub goes by three names.
pub fn canonical_host(host: &str) -> String {
    match host.to_lowercase() {
        host if matches!(&*host, "docker.io" | "index.docker.io") => DOCKER_HUB.to_owned(),
        host => host,
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(digest.parse()?)),
            None => (text, None),
        };
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_host = |host: &str| host.contains(['.', ':']) || host == "localhost";
        let (host, repository) =
            name.split_once('/').filter(|(host, _)| is_host(host)).unwrap_or((DOCKER_HUB, name));
        let host = canonical_host(host);
        let is_word = |word: &str, signs: &str| {
            !word.is_empty() && word.chars().all(|next| next.is_ascii_alphanumeric() || signs.contains(next))
        };
        let is_name = |part: &str| is_word(part, "._-") && !part.starts_with(['.', '-']);
        let is_whole = is_word(&host, ".:-[]") && is_name(tag) && repository.split('/').all(is_name);
        ensure!(is_whole, "{text:?} is not an image's name: expected [HOST/]NAME[:TAG][@DIGEST]");
        let has_capitals = repository.contains(|next: char| next.is_ascii_uppercase());
        ensure!(!has_capitals, "{text:?} is not an image's name: only its tag may have capitals");
        let prefix = if host == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self { repository: format!("{prefix}{repository}"), host, tag: tag.to_owned(), digest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shorthand_is_filled_in() {
        for (text, expected) in [
            ("python", [DOCKER_HUB, "library/python", "latest"]),
            ("docker.io/python:3.12-slim", [DOCKER_HUB, "library/python", "3.12-slim"]),
            ("team/app:V1", [DOCKER_HUB, "team/app", "V1"]),
            ("localhost/app", ["localhost", "app", "latest"]),
            ("[::1]:5000/a/b/c", ["[::1]:5000", "a/b/c", "latest"]),
        ] {
            let Reference { host, repository, tag, .. } = text.parse().unwrap();
            assert_eq!([host, repository, tag], expected);
        }
    }

    #[test]
    fn nothing_that_could_change_a_url_is_a_name() {
        for text in ["", "App", "a:", "a/../b", "a?b", "a b", "https://a.test/b", "a@sha256:12", "a.test#/b"]
        {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
