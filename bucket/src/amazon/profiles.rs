//! Reads the AWS tools' shared `config` and `credentials` files.

use std::fs;
use std::path::Path;

use aws_config::profile::{Profile, ProfileSet};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_runtime::env_config::property::PropertiesKey;
use aws_types::os_shim_internal::{Env, Fs};
use futures_util::FutureExt;

use crate::error::explain;
use crate::variables::Variables;
use crate::{Error, Result};

const FILES: [(EnvConfigFileKind, &str, &str); 2] = [
    (EnvConfigFileKind::Config, "AWS_CONFIG_FILE", "~/.aws/config"),
    (EnvConfigFileKind::Credentials, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
];

pub(super) struct Profiles {
    /// Of the profile in use.
    pub name: String,
    /// Whether a variable chose it. If so, it exists.
    pub is_named: bool,
    pub files: EnvConfigFiles,
    /// The files' paths, for messages.
    paths: String,
    all: ProfileSet,
}

impl Profiles {
    pub fn read(variables: &Variables) -> Result<Self> {
        let named = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"].iter().find_map(|name| variables.get(*name));
        let name = named.map_or("default", String::as_str).to_owned();
        let mut files = EnvConfigFiles::builder();
        let mut paths = Vec::new();
        for (kind, variable, usual) in FILES {
            let path = variables.get(variable).map_or(usual, String::as_str);
            let path = match (path.strip_prefix("~/"), variables.get("HOME")) {
                (Some(rest), Some(home)) => format!("{home}/{rest}"),
                _ => path.to_owned(),
            };
            // The SDK would take a file that it cannot read for an empty one, and go on to the machine's role.
            let text = match fs::read_to_string(&path) {
                Ok(text) => text,
                Err(_) if !variables.contains_key(variable) && !Path::new(&path).exists() => String::new(),
                Err(error) => return Err(Error::Invalid(format!("cannot read {path}: {error}"))),
            };
            files = files.with_contents(kind, text);
            paths.push(path);
        }
        let (files, paths) = (files.build(), paths.join(" or "));
        let all =
            aws_config::profile::load(&Fs::real(), &Env::from_slice(&[]), &files, Some(name.clone().into()))
                .now_or_never()
                .expect("the files have been read")
                .map_err(|error| Error::Invalid(format!("{paths} is malformed: {}", explain(&error))))?;
        let profiles = Self { name, is_named: named.is_some(), files, paths, all };
        if profiles.is_named {
            profiles.find(&profiles.name)?;
        }
        Ok(profiles)
    }

    fn find(&self, name: &str) -> Result<&Profile> {
        let missing = || Error::Invalid(format!("there is no profile {name} in {}", self.paths));
        self.all.get_profile(name).ok_or_else(missing)
    }

    /// A setting of the profile in use.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all.get(key).filter(|value| !value.is_empty())
    }

    pub fn s3_endpoint(&self) -> Option<&str> {
        let of_service = self.get("services").and_then(|section| {
            let key = PropertiesKey::builder().section_key("services").section_name(section);
            let key = key.property_name("s3").sub_property_name("endpoint_url").build().ok()?;
            self.all.other_sections().get(&key).map(String::as_str)
        });
        of_service.or_else(|| self.get("endpoint_url"))
    }

    /// The profile in use, and those through which it assumes its role. The last has the first credentials.
    pub fn chain(&self) -> Result<Vec<&Profile>> {
        let mut chain = vec![self.find(&self.name)?];
        loop {
            let last = chain[chain.len() - 1];
            let has_own_keys = chain.len() > 1 && last.get("aws_access_key_id").is_some();
            match last.get("role_arn").and(last.get("source_profile")) {
                // The SDK reports a loop.
                Some(next) if !has_own_keys && chain.iter().all(|seen| seen.name() != next) => {
                    chain.push(self.find(next)?)
                }
                _ => return Ok(chain),
            }
        }
    }
}
