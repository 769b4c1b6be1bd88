//! Fits Amazon's SDK to this crate's HTTP client and messages. Its own client would need a second TLS library.

use std::error::Error;
use std::time::Duration;

use aws_config::meta::ProviderChainError;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::body::SdkBody;

/// For a request on which the SDK sets no limit.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) struct SdkClient {
    client: object_store::client::HttpClient,
    timeout: Duration,
}

impl SdkClient {
    pub fn new(client: object_store::client::HttpClient) -> Self {
        Self { client, timeout: TIMEOUT }
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, Box<dyn Error + Send + Sync>> {
        // No request for credentials streams its body.
        let request = request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec().into());
        let (head, body) = self.client.execute(request).await?.into_parts();
        Ok(http::Response::from_parts(head, SdkBody::from(body.bytes().await?)).try_into()?)
    }
}

impl HttpClient for SdkClient {
    fn http_connector(&self, settings: &HttpConnectorSettings, _: &RuntimeComponents) -> SharedHttpConnector {
        let limits = settings.connect_timeout().zip(settings.read_timeout());
        let timeout = limits.map_or(TIMEOUT, |(connect, read)| connect + read);
        SharedHttpConnector::new(Self { timeout, ..self.clone() })
    }
}

impl HttpConnector for SdkClient {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.clone();
        HttpConnectorFuture::new(async move {
            let response = tokio::time::timeout(client.timeout, client.send(request)).await;
            response.map_err(|error| ConnectorError::timeout(error.into()))?.map_err(ConnectorError::io)
        })
    }
}

/// The SDK wraps a cause in layers that say nothing, and the one that matters may be at any depth.
/// Where it reports on every source, only `source` counts.
pub(super) fn explain(error: &CredentialsError, source: &str) -> String {
    const EMPTY: [&str; 11] = [
        "a non-recoverable error occurred while loading credentials",
        "an error occurred while loading an access token",
        "an error occurred while loading credentials",
        "an unexpected error occurred",
        "dispatch failure",
        "io error",
        "service error",
        "the credential provider was not enabled",
        "the credentials provider cannot issue new credentials until the caller acts",
        "the credentials provider was not properly configured",
        "unhandled error",
    ];
    let chain = error.source().and_then(|cause| cause.downcast_ref::<ProviderChainError<CredentialsError>>());
    let attempt = chain.and_then(|chain| chain.attempts().iter().find(|attempt| attempt.name() == source));
    let error: &dyn Error = attempt.map_or(error, |attempt| attempt.error());
    let mut causes = Vec::<String>::new();
    for cause in std::iter::successors(Some(error), |cause| (*cause).source()).map(ToString::to_string) {
        if !EMPTY.contains(&cause.as_str()) && !causes.iter().any(|earlier| earlier.contains(&cause)) {
            causes.push(cause);
        }
    }
    if causes.is_empty() { error.to_string() } else { causes.join(": ") }
}
