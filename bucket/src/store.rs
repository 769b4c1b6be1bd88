//! The connection to a store, which hides how the two clouds name and delete versions.

use std::sync::Arc;

use async_trait::async_trait;
use http::StatusCode;
use object_store::client::{HttpRequest, HttpService};
use object_store::path::Path;
use object_store::{ObjectStore, PutResult, UpdateVersion};

use crate::requests::CountingClient;
use crate::transport::RETRY_TIME;

/// Names one state of an object: its entity tag in S3, and its generation in Google's store.
pub type Version = String;

pub(crate) struct Store {
    pub objects: Arc<dyn ObjectStore>,
    pub http: CountingClient,
    pub versions: Box<dyn Versions>,
}

/// How one cloud treats the versions of an object.
#[async_trait]
pub(crate) trait Versions: Send + Sync {
    /// Picks the one that conditional writes go by, from an answer to a read or a write.
    fn pick(&self, entity_tag: Option<String>, id: Option<String>) -> Version;

    /// The condition that an object is at `version`, unless no object can be.
    fn condition(&self, version: &str) -> Option<UpdateVersion>;

    /// Whether writes get ids even in a bucket that keeps no old versions.
    fn always_have_ids(&self) -> bool;

    fn permission_to_delete(&self) -> &'static str;

    /// The signed request that deletes one version, which `object_store` lacks.
    async fn deletion(&self, path: &Path, id: &str) -> Option<HttpRequest>;
}

/// What came of deleting one version of an object.
pub(crate) enum Removal {
    Done,
    /// The bucket seems to keep no old versions.
    NotKept,
    /// Asking again soon will not help.
    Refused(StatusCode),
    Failed,
}

impl Store {
    pub fn version_of(&self, put: PutResult) -> Version {
        self.versions.pick(put.e_tag, put.version)
    }

    pub async fn delete_version(&self, path: &Path, id: &str) -> Removal {
        let status =
            async { Some(self.http.call(self.versions.deletion(path, id).await?).await.ok()?.status()) };
        let Ok(Some(status)) = tokio::time::timeout(RETRY_TIME, status).await else { return Removal::Failed };
        match status.as_u16() {
            404 if self.versions.always_have_ids() => Removal::NotKept,
            200..300 | 404 => Removal::Done,
            400 | 403 | 405 | 501 => Removal::Refused(status),
            _ => Removal::Failed,
        }
    }
}
