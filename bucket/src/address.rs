//! Where a bucket is, and how to reach it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, S3ConditionalPut};
use object_store::path::Path;
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use reqwest::Url;

use crate::requests::CountingClient;
use crate::store::Store;
use crate::{Error, Result};

/// In the order in which they count.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
/// A request that fails is tried again, after ever longer waits, for this long.
pub(crate) const RETRY_TIME: Duration = Duration::from_secs(8);
pub(crate) const FIRST_BACKOFF: Duration = Duration::from_millis(50);

/// `s3://BUCKET[/PREFIX]`. Parsing it also takes the `AWS_` variables of this process.
#[derive(Clone)]
pub struct Address {
    bucket: String,
    prefix: Path,
    /// The endpoint, the region and the credentials, under their usual names.
    pub variables: BTreeMap<String, String>,
    /// Added to every request, for the benchmark.
    #[doc(hidden)]
    pub delay: Duration,
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid =
            || Error::Invalid(format!("{text:?} is no store; write s3://BUCKET or s3://BUCKET/PREFIX"));
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(invalid)?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name =
            !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_name || !scheme.eq_ignore_ascii_case("s3") {
            return Err(invalid());
        }
        let prefix = Path::parse(prefix).map_err(|_| invalid())?;
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty())
            .collect();
        Ok(Self { bucket: bucket.to_owned(), prefix, variables, delay: Duration::ZERO })
    }
}

/// Leaves the credentials out.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url())
    }
}

impl Address {
    /// The address as `s3://BUCKET[/PREFIX]`, without credentials.
    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket, self.prefix).trim_end_matches('/').to_owned()
    }

    /// A folder of this one.
    pub fn join(&self, folder: &str) -> Self {
        Self { prefix: self.path(folder), ..self.clone() }
    }

    pub(crate) fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }

    fn endpoint(&self) -> Result<Option<Url>> {
        let Some((name, text)) = ENDPOINTS.iter().find_map(|name| self.variables.get_key_value(*name)) else {
            return Ok(None);
        };
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.map(Some).ok_or_else(|| Error::Invalid(format!("{name} is not an http:// or https:// URL")))
    }

    fn is_on_loopback(&self) -> bool {
        let is_local = |host: &str| {
            host == "localhost"
                || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        self.endpoint().ok().flatten().is_some_and(|url| url.host_str().is_some_and(is_local))
    }

    /// For a machine inside this one, to which this one's loopback address is `gateway`.
    pub fn seen_through(&self, gateway: Ipv4Addr) -> Self {
        let mut inside = self.clone();
        if let Some(mut url) = self.endpoint().ok().flatten().filter(|_| self.is_on_loopback()) {
            let _ = url.set_ip_host(gateway.into());
            inside.variables.insert(ENDPOINTS[0].into(), url.into());
            inside.variables.insert("AWS_ALLOW_HTTP".into(), "true".into());
        }
        inside
    }

    pub(crate) fn connect(&self) -> Result<Store> {
        // It fails only if a provider has been chosen already.
        #[allow(deprecated, reason = "the provider that replaces it takes minutes to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = AmazonS3Builder::new();
        let mut options = ClientOptions::new();
        for (name, value) in self.variables.iter().filter(|(name, _)| !ENDPOINTS.contains(&name.as_str())) {
            match name.to_ascii_lowercase().parse() {
                Ok(AmazonS3ConfigKey::Client(key)) => options = options.with_config(key, value),
                Ok(key) => builder = builder.with_config(key, value),
                Err(_) => {}
            }
        }
        if let Some(url) = self.endpoint()? {
            let setting = self.variables.get("AWS_ALLOW_HTTP").map(|value| value.to_lowercase());
            let is_allowed = self.is_on_loopback() || matches!(setting.as_deref(), Some("true" | "1"));
            if url.scheme() == "http" && !is_allowed {
                return Err(Error::Invalid(format!(
                    "{url} would get all data in the clear; use https, or set AWS_ALLOW_HTTP=true"
                )));
            }
            options = options.with_allow_http(is_allowed);
            builder = builder.with_endpoint(url.as_str().trim_end_matches('/'));
        }
        let backoff =
            BackoffConfig { init_backoff: FIRST_BACKOFF, max_backoff: Duration::from_secs(2), base: 2.0 };
        let options = options.with_timeout(Duration::from_secs(170));
        let builder = builder
            .with_bucket_name(&self.bucket)
            // Not every store has that request.
            .with_disable_bulk_delete(true)
            .with_conditional_put(S3ConditionalPut::ETagMatch)
            .with_client_options(options.clone())
            .with_retry(RetryConfig { backoff, max_retries: 100, retry_timeout: RETRY_TIME });
        let unusable = |error| Error::Invalid(format!("cannot use {}: {error}", self.url()));
        // Credentials come through a client of their own, whose requests do not count.
        let credentials = builder.clone().build().map_err(unusable)?.credentials().clone();
        let http = CountingClient::new(&options).map_err(unusable)?;
        let objects = builder.with_credentials(credentials).with_http_connector(http.clone()).build();
        Ok(Store { objects: objects.map_err(unusable)?, http })
    }
}
