//! Where a bucket is, and how to reach it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;
use std::time::Duration;

use object_store::path::Path;

use crate::store::Store;
use crate::{Error, Result, amazon, google, relay};

/// Tells the machine inside why the settings outside are unusable.
const FAULT: &str = "FORKLING_STORE_FAULT";

/// Whose interface the store has.
#[derive(Clone, Copy)]
enum Cloud {
    Amazon,
    Google,
}

impl Cloud {
    fn scheme(self) -> &'static str {
        match self {
            Self::Amazon => "s3",
            Self::Google => "gs",
        }
    }

    fn reads(self, variable: &str) -> bool {
        ["HOME", FAULT, relay::VARIABLE].contains(&variable)
            || match self {
                Self::Amazon => variable.starts_with("AWS_"),
                Self::Google => variable.starts_with("GOOGLE_") || variable == "CLOUDSDK_CONFIG",
            }
    }
}

/// `s3://BUCKET[/PREFIX]` or `gs://BUCKET[/PREFIX]`. Parsing it also takes this process's `HOME`, and its `AWS_`
/// or `GOOGLE_` variables.
#[derive(Clone)]
pub struct Address {
    cloud: Cloud,
    bucket: String,
    prefix: Path,
    /// The endpoint, the region and the credentials, under their usual names.
    pub variables: BTreeMap<String, String>,
    /// Added to every request, for the benchmark.
    #[doc(hidden)]
    pub delay: Duration,
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Error::Invalid(format!(
                "{text:?} is no store; write s3://BUCKET[/PREFIX] or gs://BUCKET[/PREFIX]"
            ))
        };
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(invalid)?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name =
            !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let cloud = [Cloud::Amazon, Cloud::Google]
            .into_iter()
            .find(|cloud| scheme.eq_ignore_ascii_case(cloud.scheme()));
        let cloud = cloud.filter(|_| is_name).ok_or_else(invalid)?;
        let prefix = Path::parse(prefix).map_err(|_| invalid())?;
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, value)| cloud.reads(name) && !value.is_empty())
            .collect();
        Ok(Self { cloud, bucket: bucket.to_owned(), prefix, variables, delay: Duration::ZERO })
    }
}

/// Leaves the credentials out.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url())
    }
}

impl Address {
    /// The address as a URL, without credentials.
    pub fn url(&self) -> String {
        format!("{}://{}/{}", self.cloud.scheme(), self.bucket, self.prefix).trim_end_matches('/').to_owned()
    }

    /// A folder of this one.
    pub fn join(&self, folder: &str) -> Self {
        Self { prefix: self.path(folder), ..self.clone() }
    }

    pub(crate) fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }

    /// For a machine inside this one, to which this one's loopback address is `gateway`, and which has none of
    /// this one's files or programs. The result's `variables` are all that it needs.
    ///
    /// Unless the credentials are plain keys in the variables, this starts a thread that hands out fresh ones on
    /// loopback until the process ends. If the settings are unusable, `Bucket::new` says so on the machine inside.
    pub fn seen_through(&self, gateway: Ipv4Addr) -> Self {
        let variables = match self.cloud {
            Cloud::Amazon => amazon::variables_inside(&self.variables, gateway),
            Cloud::Google => google::variables_inside(&self.bucket, &self.variables, gateway),
        };
        let variables = variables.unwrap_or_else(|error| [(FAULT.to_owned(), error.to_string())].into());
        Self { variables, ..self.clone() }
    }

    pub(crate) fn connect(&self) -> Result<Store> {
        if let Some(fault) = self.variables.get(FAULT) {
            return Err(Error::Invalid(fault.clone()));
        }
        match self.cloud {
            Cloud::Amazon => amazon::connect(&self.bucket, &self.variables),
            Cloud::Google => google::connect(&self.bucket, &self.variables),
        }
    }
}
