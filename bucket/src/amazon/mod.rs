//! Connects to S3, or to a store with its interface.

mod profiles;
mod sdk;
mod settings;
mod source;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential, S3ConditionalPut};
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::path::Path;
use object_store::signer::{SignedUrlOptions, Signer};
use object_store::{CredentialProvider, UpdateVersion};

use self::profiles::Profiles;
use self::settings::{ALLOW_HTTP, ENDPOINTS, client_options, endpoint, region, setting};
use self::source::Source;
use crate::credentials::Credentials;
use crate::error::explain;
use crate::requests::CountingClient;
use crate::store::{Store, Version, Versions};
use crate::transport::{http_client, retries};
use crate::variables::Variables;
use crate::{Error, Result, relay};

pub(crate) fn connect(bucket: &str, variables: &Variables) -> Result<Store> {
    let profiles = Profiles::read(variables)?;
    let endpoint = endpoint(variables, &profiles)?;
    let credentials = match relay::credentials(variables)? {
        Some(relayed) => relayed,
        None => Source::choose(variables, &profiles)?.credentials(variables, &profiles)?,
    };
    let mut builder = AmazonS3Builder::new();
    for (name, value) in variables.iter().filter(|(name, _)| !ENDPOINTS.contains(&name.as_str())) {
        if let Some(key) = setting(name) {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(endpoint) = &endpoint {
        builder = builder.with_endpoint(endpoint.as_str());
    }
    let options = client_options(variables).with_allow_http(endpoint.is_some_and(|found| found.is_plain()));
    let http = CountingClient::new(http_client(&options)?);
    let objects = builder
        .with_bucket_name(bucket)
        .with_region(region(variables, &profiles))
        .with_credentials(Arc::new(Provider(credentials)))
        .with_http_connector(http.clone())
        // Not every store has that request.
        .with_disable_bulk_delete(true)
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        .with_retry(retries())
        .build()
        .map_err(|error| Error::Invalid(format!("cannot use the bucket {bucket}: {}", explain(&error))))?;
    Ok(Store { objects: Arc::new(objects.clone()), http, versions: Box::new(objects) })
}

pub(crate) fn variables_inside(variables: &Variables, gateway: Ipv4Addr) -> Result<Variables> {
    let profiles = Profiles::read(variables)?;
    let source = Source::choose(variables, &profiles)?;
    let mut inside = variables.clone();
    // The rest name profiles, files and services that only this machine has.
    inside.retain(|name, _| setting(name).is_some() && !ENDPOINTS.contains(&name.as_str()));
    inside.insert("AWS_REGION".into(), region(variables, &profiles));
    if let Some(endpoint) = endpoint(variables, &profiles)? {
        inside.extend(endpoint.variables_inside(gateway, ENDPOINTS[0], ALLOW_HTTP));
    }
    if !matches!(source, Source::Variables(_)) {
        inside.extend([relay::start(source.credentials(variables, &profiles)?, gateway)?]);
    }
    Ok(inside)
}

#[async_trait]
impl Versions for AmazonS3 {
    fn pick(&self, entity_tag: Option<String>, _: Option<String>) -> Version {
        entity_tag.unwrap_or_default()
    }

    fn condition(&self, version: &str) -> Option<UpdateVersion> {
        Some(UpdateVersion { e_tag: Some(version.to_owned()), version: None })
    }

    fn always_have_ids(&self) -> bool {
        false
    }

    fn permission_to_delete(&self) -> &'static str {
        "s3:DeleteObjectVersion"
    }

    async fn deletion(&self, path: &Path, id: &str) -> Option<HttpRequest> {
        let options = SignedUrlOptions::new().with_query([("versionId", id)]);
        let url = self.signed_url_opts(http::Method::DELETE, path, Duration::from_secs(900), &options).await;
        http::Request::delete(url.ok()?.as_str()).body(HttpRequestBody::empty()).ok()
    }
}

#[derive(Debug)]
struct Provider(Arc<Credentials>);

#[async_trait]
impl CredentialProvider for Provider {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys = self.0.for_store("S3").await?;
        Ok(Arc::new(AwsCredential { key_id: keys.id, secret_key: keys.secret, token: keys.session_token }))
    }
}
