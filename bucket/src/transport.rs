//! Makes HTTP clients, and says how their requests are retried.

use std::time::Duration;

use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};

use crate::error::explain;
use crate::{Error, Result};

/// A request that fails is tried again, after ever longer waits, for this long.
pub(crate) const RETRY_TIME: Duration = Duration::from_secs(8);
pub(crate) const FIRST_BACKOFF: Duration = Duration::from_millis(50);

pub(crate) fn retries() -> RetryConfig {
    let backoff =
        BackoffConfig { init_backoff: FIRST_BACKOFF, max_backoff: Duration::from_secs(2), base: 2.0 };
    RetryConfig { backoff, max_retries: 100, retry_timeout: RETRY_TIME }
}

/// Must come before any HTTP client is made.
pub(crate) fn choose_cryptography() {
    // It fails only if a provider has been chosen already.
    #[allow(deprecated, reason = "the provider that replaces it takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub(crate) fn http_client(options: &ClientOptions) -> Result<HttpClient> {
    choose_cryptography();
    let client = ReqwestConnector::default().connect(&options.clone().with_timeout(Duration::from_secs(170)));
    client.map_err(|error| Error::Invalid(format!("cannot make a client for the store: {}", explain(&error))))
}
