//! The URL of a service, and whether it may be reached in the clear.

use std::net::{IpAddr, Ipv4Addr};

use reqwest::Url;

use crate::variables::{Variables, is_on};
use crate::{Error, Result};

pub(crate) struct Endpoint(Url);

impl Endpoint {
    /// `setting` says where the text is from. `allow_http` names the variable that allows HTTP beyond loopback.
    pub fn parse(setting: &str, text: &str, variables: &Variables, allow_http: &str) -> Result<Self> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let invalid = || Error::Invalid(format!("{setting} is not an http:// or https:// URL"));
        let endpoint = Self(url.ok_or_else(invalid)?);
        if endpoint.is_plain() && !endpoint.is_on_loopback() && !is_on(variables.get(allow_http)) {
            return Err(Error::Invalid(format!(
                "{} would get all data in the clear; use https, or set {allow_http}=true",
                endpoint.0
            )));
        }
        Ok(endpoint)
    }

    /// Without a slash at the end.
    pub fn as_str(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    pub fn is_plain(&self) -> bool {
        self.0.scheme() == "http"
    }

    fn is_on_loopback(&self) -> bool {
        let address = self.host().trim_matches(['[', ']']).parse::<IpAddr>();
        self.host() == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }

    /// The two variables that lead here from a machine to which this one's loopback address is `gateway`.
    pub fn variables_inside(&self, gateway: Ipv4Addr, name: &str, allow_http: &str) -> [(String, String); 2] {
        let mut url = self.0.clone();
        if self.is_on_loopback() {
            url.set_ip_host(gateway.into()).expect("an HTTP URL has a host");
        }
        [(name.to_owned(), url.into()), (allow_http.to_owned(), self.is_plain().to_string())]
    }
}
