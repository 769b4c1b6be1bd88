//! The endpoint, the region and the client's options, from the variables or else the profile.

use object_store::ClientOptions;
use object_store::aws::AmazonS3ConfigKey;

use super::profiles::Profiles;
use crate::endpoint::Endpoint;
use crate::variables::{Variables, is_on};
use crate::{Error, Result};

/// In the order in which they count.
pub(super) const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
pub(super) const ALLOW_HTTP: &str = "AWS_ALLOW_HTTP";

pub(super) fn setting(variable: &str) -> Option<AmazonS3ConfigKey> {
    variable.to_ascii_lowercase().parse().ok()
}

pub(super) fn client_options(variables: &Variables) -> ClientOptions {
    variables.iter().fold(ClientOptions::new(), |options, (name, value)| match setting(name) {
        Some(AmazonS3ConfigKey::Client(key)) => options.with_config(key, value),
        _ => options,
    })
}

pub(super) fn region(variables: &Variables, profiles: &Profiles) -> String {
    let named = ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().find_map(|name| variables.get(*name));
    named.map(String::as_str).or_else(|| profiles.get("region")).unwrap_or("us-east-1").to_owned()
}

pub(super) fn endpoint(variables: &Variables, profiles: &Profiles) -> Result<Option<Endpoint>> {
    let is_ignored = variables.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS").map(String::as_str);
    if is_on(is_ignored.or_else(|| profiles.get("ignore_configured_endpoint_urls"))) {
        return Ok(None);
    }
    let named = ENDPOINTS.iter().find_map(|name| Some((name.to_string(), variables.get(*name)?.as_str())));
    let saved = || Some((format!("endpoint_url in the profile {}", profiles.name), profiles.s3_endpoint()?));
    let Some((setting, text)) = named.or_else(saved) else { return Ok(None) };
    let endpoint = Endpoint::parse(&setting, text, variables, ALLOW_HTTP)?;
    if endpoint.host().trim_end_matches('.').ends_with(".googleapis.com") {
        return Err(Error::Invalid(format!(
            "{setting} names Google's store, whose S3 interface has no conditional writes; use gs://BUCKET[/PREFIX]"
        )));
    }
    Ok(Some(endpoint))
}
