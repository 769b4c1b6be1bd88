//! Connects to Google Cloud Storage through its XML interface, where conditions go by an object's generation.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use object_store::client::{HttpClient, HttpError, HttpRequest, HttpRequestBody, HttpResponse, HttpService};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path;
use object_store::{ClientOptions, CredentialProvider, UpdateVersion};
use reqwest::Url;

use crate::credentials::{Credentials, Expiry, Keys};
use crate::endpoint::Endpoint;
use crate::error::explain;
use crate::requests::{CountingClient, is_listing};
use crate::store::{Store, Version, Versions};
use crate::transport::{choose_cryptography, http_client, retries};
use crate::variables::Variables;
use crate::{Error, Result, relay};

const ENDPOINT: &str = "GOOGLE_BASE_URL";
const ALLOW_HTTP: &str = "GOOGLE_ALLOW_HTTP";
/// `object_store` does not say when a token expires, but gives out none with less than four minutes left.
const TOKEN_LIFE: Duration = Duration::from_secs(180);

pub(crate) fn connect(bucket: &str, variables: &Variables) -> Result<Store> {
    let endpoint = endpoint(variables)?;
    let options = client_options(variables).with_allow_http(endpoint.is_plain());
    let http = CountingClient::new(HttpClient::new(ListsGenerations(http_client(&options)?)));
    let credentials = credentials(bucket, variables)?;
    let objects = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_base_url(endpoint.as_str())
        .with_credentials(Arc::new(Provider(credentials.clone())))
        .with_http_connector(http.clone())
        .with_retry(retries())
        .build()
        .map_err(|error| Error::Invalid(format!("cannot use the bucket {bucket}: {}", explain(&error))))?;
    let versions = Box::new(Generations { bucket: format!("{}/{bucket}", endpoint.as_str()), credentials });
    Ok(Store { objects: Arc::new(objects), http, versions })
}

pub(crate) fn variables_inside(bucket: &str, variables: &Variables, gateway: Ipv4Addr) -> Result<Variables> {
    let mut inside = variables.clone();
    inside.retain(|name, _| matches!(setting(name), Some(GoogleConfigKey::Client(_))));
    inside.extend(endpoint(variables)?.variables_inside(gateway, ENDPOINT, ALLOW_HTTP));
    inside.extend([relay::start(credentials(bucket, variables)?, gateway)?]);
    Ok(inside)
}

fn endpoint(variables: &Variables) -> Result<Endpoint> {
    let text = variables.get(ENDPOINT).map_or("https://storage.googleapis.com", String::as_str);
    Endpoint::parse(ENDPOINT, text, variables, ALLOW_HTTP)
}

fn setting(variable: &str) -> Option<GoogleConfigKey> {
    variable.to_ascii_lowercase().parse().ok()
}

fn client_options(variables: &Variables) -> ClientOptions {
    variables.iter().fold(ClientOptions::new(), |options, (name, value)| match setting(name) {
        Some(GoogleConfigKey::Client(key)) => options.with_config(key, value),
        _ => options,
    })
}

/// Those that the variables name, or else `gcloud`'s application default credentials, or else the machine's.
fn credentials(bucket: &str, variables: &Variables) -> Result<Arc<Credentials>> {
    use GoogleConfigKey::{ApplicationCredentials, BearerToken, ServiceAccount, ServiceAccountKey};
    if let Some(relayed) = relay::credentials(variables)? {
        return Ok(relayed);
    }
    let named = [BearerToken, ServiceAccountKey, ServiceAccount, ApplicationCredentials]
        .into_iter()
        .find_map(|key| {
            let (name, value) = variables.iter().find(|(name, _)| setting(name) == Some(key))?;
            Some((name.clone(), key, value.clone()))
        });
    let saved = || {
        let usual = || Some(PathBuf::from(variables.get("HOME")?).join(".config/gcloud"));
        let folder = variables.get("CLOUDSDK_CONFIG").map(PathBuf::from).or_else(usual)?;
        let file = Some(folder.join("application_default_credentials.json")).filter(|file| file.exists())?;
        Some((file.display().to_string(), ApplicationCredentials, file.display().to_string()))
    };
    let builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_client_options(client_options(variables))
        .with_retry(retries());
    let (source, builder) = match named.or_else(saved) {
        Some((source, key, value)) => (source, builder.with_config(key, value)),
        None => ("the machine's service account, as no others are set".to_owned(), builder),
    };
    choose_cryptography();
    // This second client only fetches tokens, so its requests are not counted.
    let client = builder.build().map_err(|error| {
        Error::Invalid(format!("cannot get credentials from {source}: {}", explain(&error)))
    })?;
    Ok(Credentials::new(source, move || {
        let provider = client.credentials().clone();
        async move {
            let token = provider.get_credential().await.map_err(|error| explain(&error))?;
            let expiry = Expiry::At(SystemTime::now() + TOKEN_LIFE);
            Ok(Keys { secret: token.bearer.clone(), expiry, ..Keys::default() })
        }
    }))
}

#[derive(Debug)]
struct Provider(Arc<Credentials>);

#[async_trait]
impl CredentialProvider for Provider {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        Ok(Arc::new(GcpCredential { bearer: self.0.for_store("GCS").await?.secret }))
    }
}

/// Puts each listed object's generation in the place of its entity tag, since `object_store` drops the generation.
#[derive(Debug)]
struct ListsGenerations(HttpClient);

#[async_trait]
impl HttpService for ListsGenerations {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        if !is_listing(&request) {
            return self.0.execute(request).await;
        }
        let (mut head, body) = self.0.execute(request).await?.into_parts();
        // Names cannot be mistaken for these tags, since XML escapes their brackets.
        let listing = String::from_utf8_lossy(&body.bytes().await?)
            .replace("<ETag>", "<Hash>")
            .replace("</ETag>", "</Hash>")
            .replace("<Generation>", "<ETag>")
            .replace("</Generation>", "</ETag>");
        head.headers.remove(http::header::CONTENT_LENGTH);
        Ok(HttpResponse::from_parts(head, listing.into()))
    }
}

struct Generations {
    /// Its URL.
    bucket: String,
    credentials: Arc<Credentials>,
}

#[async_trait]
impl Versions for Generations {
    fn pick(&self, _: Option<String>, generation: Option<String>) -> Version {
        generation.unwrap_or_default()
    }

    fn condition(&self, version: &str) -> Option<UpdateVersion> {
        // Generation 0 would mean that the object is absent.
        let is_possible = version.parse().is_ok_and(|generation: u64| generation > 0);
        is_possible.then(|| UpdateVersion { e_tag: None, version: Some(version.to_owned()) })
    }

    fn always_have_ids(&self) -> bool {
        true
    }

    fn permission_to_delete(&self) -> &'static str {
        "storage.objects.delete"
    }

    async fn deletion(&self, path: &Path, generation: &str) -> Option<HttpRequest> {
        let mut url = Url::parse(&self.bucket).ok()?;
        url.path_segments_mut().ok()?.push(path.as_ref());
        url.query_pairs_mut().append_pair("generation", generation);
        let token = self.credentials.get().await.ok()?.secret;
        let request = http::Request::delete(url.as_str()).header("authorization", format!("Bearer {token}"));
        request.header("content-length", 0).body(HttpRequestBody::empty()).ok()
    }
}
