//! Chooses where the credentials come from, in the AWS tools' order, and fetches them from there alone.
//!
//! The SDK by itself tries one source after another, so a mistyped profile would end at the machine's role. Here it
//! is shown only the source that was chosen.

use std::sync::Arc;

use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::ProvideCredentials;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::Env;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use super::profiles::Profiles;
use super::sdk::{SdkClient, explain};
use super::settings::{ALLOW_HTTP, client_options, region};
use crate::credentials::{Credentials, Expiry, Keys};
use crate::endpoint::Endpoint;
use crate::transport::http_client;
use crate::variables::Variables;
use crate::{Error, Result};

const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const CONTAINER: [&str; 2] = ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
/// Of the services that are sent secrets in exchange for keys.
const ENDPOINTS: [&str; 4] =
    ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL_SSO", "AWS_ENDPOINT_URL_SSO_OIDC"];
/// A profile with any of these is meant to give credentials.
const CREDENTIAL_SETTINGS: [&str; 12] = [
    "aws_access_key_id",
    "aws_secret_access_key",
    "credential_process",
    "credential_source",
    "login_session",
    "role_arn",
    "source_profile",
    "sso_account_id",
    "sso_role_name",
    "sso_session",
    "sso_start_url",
    "web_identity_token_file",
];

#[derive(Clone)]
pub(super) enum Source {
    Variables(Keys),
    Profile,
    WebIdentity,
    Container,
    Machine,
}

impl Source {
    pub fn choose(variables: &Variables, profiles: &Profiles) -> Result<Self> {
        let get = |name: &str| variables.get(name).cloned();
        let half = |set, unset| Err(Error::Invalid(format!("{set} is set, but {unset} is not")));
        match (get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY")) {
            (Some(id), Some(secret)) => {
                let session_token = get("AWS_SESSION_TOKEN");
                return Ok(Self::Variables(Keys { id, secret, session_token, expiry: Expiry::Never }));
            }
            (Some(_), None) => return half("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
            (None, Some(_)) => return half("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"),
            (None, None) => {}
        }
        if !profiles.is_named && variables.contains_key(TOKEN_FILE) {
            let has_role = variables.contains_key("AWS_ROLE_ARN");
            return if has_role { Ok(Self::WebIdentity) } else { half(TOKEN_FILE, "AWS_ROLE_ARN") };
        }
        if CREDENTIAL_SETTINGS.iter().any(|key| profiles.get(key).is_some()) {
            return check_profile(profiles).map(|()| Self::Profile);
        }
        if profiles.is_named {
            return Err(Error::Invalid(format!(
                "the profile {} has no credentials; to use the machine's role, give it \
                 `credential_source = Ec2InstanceMetadata` or `EcsContainer`",
                profiles.name
            )));
        }
        let is_in_container = CONTAINER.iter().any(|name| variables.contains_key(*name));
        Ok(if is_in_container { Self::Container } else { Self::Machine })
    }

    pub fn credentials(self, variables: &Variables, profiles: &Profiles) -> Result<Arc<Credentials>> {
        let name = match self {
            Self::Variables(keys) => return Ok(Credentials::fixed("the AWS_ variables", keys)),
            Self::Profile => format!("the profile {}", profiles.name),
            Self::WebIdentity => TOKEN_FILE.to_owned(),
            Self::Container => "the container's role".to_owned(),
            Self::Machine => "the machine's role, as no keys or profile are set".to_owned(),
        };
        for (name, text) in ENDPOINTS.iter().filter_map(|name| variables.get_key_value(*name)) {
            Endpoint::parse(name, text, variables, ALLOW_HTTP)?;
        }
        // The machine's and the container's services speak only HTTP.
        let client = SdkClient::new(http_client(&client_options(variables).with_allow_http(true))?);
        let variables = variables.clone();
        Ok(Credentials::new(name, move || {
            // The SDK would log each failure twice more.
            self.clone().fetch(variables.clone(), client.clone()).with_subscriber(NoSubscriber::new())
        }))
    }

    /// Reads the files anew, since logging in again rewrites them.
    async fn fetch(self, variables: Variables, client: SdkClient) -> std::result::Result<Keys, String> {
        let profiles = Profiles::read(&variables).map_err(|error| error.to_string())?;
        let shown = self.variables_for_sdk(&variables, &profiles).map_err(|error| error.to_string())?;
        let shown = Vec::from_iter(shown.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let files = match self {
            // The SDK would prefer the default profile.
            Self::WebIdentity => {
                EnvConfigFiles::builder().with_contents(EnvConfigFileKind::Config, "").build()
            }
            _ => profiles.files.clone(),
        };
        let config = aws_config::defaults(BehaviorVersion::latest())
            .env(Env::from_slice(&shown))
            .profile_files(files)
            .profile_name(&profiles.name)
            .region(Region::new(region(&variables, &profiles)))
            .http_client(client)
            .load()
            .await;
        let provider = config.credentials_provider().expect("the default chain was not turned off");
        let found = provider.provide_credentials().await.map_err(|error| {
            let cause = explain(&error, self.name_in_sdk());
            if matches!(self, Self::Profile) && uses_sso(&profiles) {
                return format!("{cause}; try `aws sso login --profile {}`", profiles.name);
            }
            cause
        })?;
        let expiry = match found.expiry() {
            Some(time) => Expiry::At(time),
            // Such a program is run once, since it may ask for a password.
            None if profiles.get("credential_process").is_some() => Expiry::Never,
            None => Expiry::Unknown,
        };
        Ok(Keys {
            id: found.access_key_id().to_owned(),
            secret: found.secret_access_key().to_owned(),
            session_token: found.session_token().map(str::to_owned),
            expiry,
        })
    }

    fn name_in_sdk(&self) -> &'static str {
        match self {
            Self::Variables(_) => "Environment",
            Self::Profile => "Profile",
            Self::WebIdentity => "WebIdentityToken",
            Self::Container => "EcsContainer",
            Self::Machine => "Ec2InstanceMetadata",
        }
    }

    fn variables_for_sdk(&self, variables: &Variables, profiles: &Profiles) -> Result<Variables> {
        let base = match self {
            Self::Profile => profiles.chain()?.pop().and_then(|profile| profile.get("credential_source")),
            _ => None,
        };
        let is_base = |source: Self| base.is_some_and(|base| base.eq_ignore_ascii_case(source.name_in_sdk()));
        let mut shown = variables.clone();
        if !matches!(self, Self::WebIdentity) {
            shown.remove(TOKEN_FILE);
        }
        if !matches!(self, Self::Container) && !is_base(Self::Container) {
            shown.retain(|name, _| !name.starts_with("AWS_CONTAINER_"));
        }
        if !matches!(self, Self::Machine) && !is_base(Self::Machine) {
            shown.insert("AWS_EC2_METADATA_DISABLED".into(), "true".into());
        }
        if let Some(endpoint) = variables.get("AWS_METADATA_ENDPOINT") {
            shown.entry("AWS_EC2_METADATA_SERVICE_ENDPOINT".into()).or_insert_with(|| endpoint.clone());
        }
        Ok(shown)
    }
}

/// Refuses what the SDK would ignore, or explain in its own terms.
fn check_profile(profiles: &Profiles) -> Result<()> {
    for profile in profiles.chain()? {
        let asks_for_code = profile.get("role_arn").and(profile.get("mfa_serial")).is_some();
        if asks_for_code || profile.get("login_session").is_some() {
            return Err(Error::Invalid(format!(
                "the profile {0} needs the AWS CLI; use another that has \
                 `credential_process = aws configure export-credentials --profile {0}`",
                profiles.name
            )));
        }
    }
    Ok(())
}

fn uses_sso(profiles: &Profiles) -> bool {
    let base = profiles.chain().ok().and_then(|mut chain| chain.pop());
    base.is_some_and(|profile| profile.get("sso_session").or(profile.get("sso_start_url")).is_some())
}
