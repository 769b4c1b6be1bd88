//! The credentials that `docker login` has saved.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::options::Credentials;
use crate::error::{Context, Result, invalid};
use crate::image::manifest::parse;
use crate::reference::{DOCKER_HUB, canonical_host};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Auth>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    auth: String,
    username: String,
    password: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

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
    let config: DockerConfig = parse(&bytes, &path.display().to_string())?;
    let helper = entry(&config.cred_helpers, host).unwrap_or(&config.creds_store);
    if let Some(credentials) = ask(helper, host) {
        return Ok(Some(credentials));
    }
    let Some(Auth { auth, username, password }) = entry(&config.auths, host) else { return Ok(None) };
    if auth.is_empty() {
        return Ok((!username.is_empty())
            .then(|| Credentials { username: username.clone(), password: password.clone() }));
    }
    let pair = BASE64_STANDARD.decode(auth).ok().and_then(|pair| String::from_utf8(pair).ok());
    match pair.as_ref().and_then(|pair| pair.split_once(':')) {
        Some((username, password)) => {
            Ok(Some(Credentials { username: username.into(), password: password.into() }))
        }
        None => invalid(format!("{}: the auth for {host} is not USER:PASSWORD in Base64", path.display())),
    }
}

/// A key is a host or a URL.
fn entry<'a, T>(entries: &'a BTreeMap<String, T>, host: &str) -> Option<&'a T> {
    entries.iter().find_map(|(key, value)| {
        let address = key.split_once("://").map_or(&**key, |(_, address)| address);
        (canonical_host(address.split('/').next()?) == host).then_some(value)
    })
}

/// A helper that is missing, or knows no such host, must not keep a public image from being pulled.
fn ask(helper: &str, host: &str) -> Option<Credentials> {
    if helper.is_empty() {
        return None;
    }
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
    let server = if host == DOCKER_HUB { "https://index.docker.io/v1/" } else { host };
    let _ = child.stdin.take()?.write_all(server.as_bytes());
    let HelperAnswer { username, secret } =
        serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()?;
    (!secret.is_empty()).then_some(Credentials { username, password: secret })
}
