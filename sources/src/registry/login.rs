//! The credentials that `docker login` has saved.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::{env, fs};

use docker_credential::CredentialRetrievalError::{
    ConfigReadError, CredentialDecodingError, CredentialMismatchError,
};
use docker_credential::DockerCredential::{IdentityToken, UsernamePassword};
use docker_credential::get_credential_from_reader;
use serde_json::{Map, Value, json};

use super::client::{Credentials, IDENTITY_TOKEN};
use crate::error::{Context, Result};
use crate::image::manifest::parse;
use crate::reference::DOCKER_HUB;

/// The names under which a login for Docker Hub may be saved. Docker's own is first.
const DOCKER_HUB_KEYS: [&str; 2] = ["https://index.docker.io/v1/", "docker.io"];

/// Asks the credential helper for `host`, and then looks in the configuration file itself.
pub fn saved(host: &str) -> Result<Option<Credentials>> {
    let folder = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let Some(folder) = folder.or_else(|| Some(env::home_dir()?.join(".docker"))) else { return Ok(None) };
    let path = folder.join("config.json");
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.context(format_args!("cannot read {}", path.display()))?,
    };
    if bytes.trim_ascii().is_empty() {
        return Ok(None);
    }
    let configs = split(parse(&bytes, &path.display().to_string())?);
    let keys = if host == DOCKER_HUB { &DOCKER_HUB_KEYS[..] } else { &[host] };
    for config in configs {
        for key in keys {
            let (username, password) = match get_credential_from_reader(config.to_string().as_bytes(), key) {
                Ok(UsernamePassword(username, password)) => (username, password),
                Ok(IdentityToken(token)) => (IDENTITY_TOKEN.to_owned(), token),
                Err(error @ (ConfigReadError | CredentialDecodingError | CredentialMismatchError)) => {
                    bail!("{}: the login for {host} is malformed: {error}", path.display());
                }
                // A helper that is missing, or knows no such host, must not keep a public image from being pulled.
                Err(_) => continue,
            };
            if !username.is_empty() || !password.is_empty() {
                return Ok(Some(Credentials { username, password }));
            }
        }
    }
    Ok(None)
}

/// Splits a configuration into its helpers and its passwords. Given both, the library would prefer a stale
/// password to the helper's.
fn split(mut config: Map<String, Value>) -> [Value; 2] {
    let mut auths = config.remove("auths").unwrap_or_default();
    let entries = auths.as_object_mut().into_iter().flat_map(Map::values_mut);
    for entry in entries.filter_map(Value::as_object_mut) {
        // The library takes an empty field for a damaged one.
        entry.retain(|_, value| value != "");
    }
    [config.into(), json!({"auths": auths})]
}
