//! The connection to a store, with the requests that `object_store` lacks.

use std::time::Duration;

use http::{Method, StatusCode};
use object_store::aws::AmazonS3;
use object_store::client::{HttpRequestBody, HttpService};
use object_store::path::Path;
use object_store::signer::{SignedUrlOptions, Signer};

use crate::address::RETRY_TIME;
use crate::requests::CountingClient;

pub(crate) struct Store {
    pub objects: AmazonS3,
    pub http: CountingClient,
}

/// What came of deleting one version of an object.
pub(crate) enum Removal {
    Done,
    /// Asking again will not help.
    Refused(StatusCode),
    Failed,
}

impl Store {
    pub async fn delete_version(&self, path: &Path, id: &str) -> Removal {
        let status = async {
            let options = SignedUrlOptions::new().with_query([("versionId", id)]);
            let url = self.objects.signed_url_opts(Method::DELETE, path, Duration::from_secs(900), &options);
            let request = http::Request::delete(url.await.ok()?.as_str()).body(HttpRequestBody::empty());
            Some(self.http.call(request.ok()?).await.ok()?.status())
        };
        match tokio::time::timeout(RETRY_TIME, status).await {
            Ok(Some(status)) if status.is_success() || status == StatusCode::NOT_FOUND => Removal::Done,
            Ok(Some(status)) if [400, 403, 405, 501].contains(&status.as_u16()) => Removal::Refused(status),
            _ => Removal::Failed,
        }
    }
}
