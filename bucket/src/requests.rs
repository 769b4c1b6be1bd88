//! Counts the HTTP requests that go to the store, which is what a cloud bills.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};

const KINDS: [&str; 5] = ["get", "put", "post", "delete", "list"];

/// An HTTP client that counts what it sends. Its clones share the counts and the connections.
#[derive(Clone, Debug)]
pub(crate) struct CountingClient {
    client: HttpClient,
    counts: Arc<[AtomicU64; KINDS.len()]>,
}

impl CountingClient {
    pub fn new(client: HttpClient) -> Self {
        Self { client, counts: Arc::default() }
    }

    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        KINDS.into_iter().zip(self.counts.iter().map(|count| count.load(Relaxed))).collect()
    }
}

pub(crate) fn is_listing(request: &HttpRequest) -> bool {
    request.uri().query().unwrap_or_default().split('&').any(|pair| pair == "list-type=2")
}

fn kind_of(request: &HttpRequest) -> &'static str {
    match request.method().as_str() {
        "PUT" => "put",
        "POST" => "post",
        "DELETE" => "delete",
        _ if is_listing(request) => "list",
        _ => "get",
    }
}

#[async_trait]
impl HttpService for CountingClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let kind = kind_of(&request);
        let index = KINDS.iter().position(|known| *known == kind).expect("every kind is listed");
        let mut attempt = Attempt { count: &self.counts[index], is_sent: true };
        let response = self.client.execute(request).await;
        attempt.is_sent = !response.as_ref().is_err_and(|error| error.kind() == HttpErrorKind::Connect);
        response
    }
}

/// Counts when dropped, so that a request that is abandoned counts too.
struct Attempt<'a> {
    count: &'a AtomicU64,
    is_sent: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.count.fetch_add(self.is_sent.into(), Relaxed);
    }
}

impl HttpConnector for CountingClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
