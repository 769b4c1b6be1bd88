//! What the proxy puts into a sandbox's requests: the headers of its rules, and secrets in place of their placeholders.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hyper::HeaderMap;
use hyper::header::{self, HeaderName, HeaderValue};

use crate::authority::ProxyAuthority;
use crate::destination::Host;

const OPENING: &str = "${e2b.secrets.";
/// Starts the reference of a secret whose placeholder is random. E2B treats rules with those apart.
pub const RANDOM_PREFIX: &str = "v2.";
/// They say where a request goes and where it ends.
const FIXED_HEADERS: [HeaderName; 4] =
    [header::HOST, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONNECTION];

/// What stands for the secret with this reference.
pub fn placeholder(reference: &str) -> String {
    format!("{OPENING}{reference}}}")
}

/// The references of the placeholders in `text`.
pub fn references(text: &str) -> impl Iterator<Item = &str> {
    text.split(OPENING).skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

/// Domains, each perhaps with `*.` in front.
#[derive(Clone, Debug, Default)]
pub struct Domains(Vec<Host>);

impl Domains {
    /// The error says what to write instead.
    pub fn parse(entries: &[String]) -> Result<Self, String> {
        let parse = |entry: &String| match Host::parse(&entry.trim().to_ascii_lowercase()) {
            Some(host @ Host::Name(_)) => Ok(host),
            Some(Host::Suffix(suffix)) if !suffix.is_empty() => Ok(Host::Suffix(suffix)),
            _ => {
                Err(format!("{entry:?} is not a domain; write one such as api.example.com or *.example.com"))
            }
        };
        entries.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|host| host.has_name(name))
    }
}

/// A secret as it is now.
pub struct SecretValue {
    /// Fit for a header.
    pub value: String,
    /// Where it may go. With none, only a rule sends it, to that rule's domain.
    pub hosts: Domains,
}

/// The secrets that one sandbox's placeholders can name.
pub trait Vault: Send + Sync {
    /// It is asked for each request.
    fn secret(&self, reference: &str) -> Option<SecretValue>;
    /// What the guest has been told to trust.
    fn authority(&self) -> io::Result<Arc<ProxyAuthority>>;
}

/// One sandbox's rules, and the secrets that it may use.
#[derive(Clone, Default)]
pub struct Injection {
    rules: Vec<(Domains, HeaderName, String)>,
    granted: BTreeSet<String>,
    vault: Option<Arc<dyn Vault>>,
}

impl Injection {
    /// `rules` has the headers to set for each domain. The guest may use the placeholders that are in `variables`.
    pub fn new<'a>(
        rules: &BTreeMap<String, BTreeMap<String, String>>,
        variables: impl Iterator<Item = &'a String>,
        vault: Option<Arc<dyn Vault>>,
    ) -> Result<Self, String> {
        let mut parsed = Vec::new();
        for (domain, headers) in rules {
            let domains = Domains::parse(std::slice::from_ref(domain))?;
            for (name, value) in headers {
                let header = HeaderName::try_from(name).ok().filter(|name| !FIXED_HEADERS.contains(name));
                let header = header.filter(|_| HeaderValue::try_from(value).is_ok());
                let header = header
                    .ok_or_else(|| format!("the rule for {domain} cannot set {name:?} to that value"))?;
                parsed.push((domains.clone(), header, value.trim_matches([' ', '\t']).to_owned()));
            }
        }
        let granted = variables.flat_map(|value| references(value)).map(str::to_owned).collect();
        Ok(Self { rules: parsed, granted, vault })
    }

    /// Whether it leaves every request as it is.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.granted.is_empty()
    }

    pub(crate) fn authority(&self) -> io::Result<Arc<ProxyAuthority>> {
        self.vault.as_ref().ok_or(io::ErrorKind::NotFound)?.authority()
    }

    fn secret(&self, reference: &str) -> Option<SecretValue> {
        self.vault.as_ref()?.secret(reference)
    }

    /// The placeholders and values of the granted secrets that are bound to `host`.
    fn bound_to(&self, host: &str) -> Vec<(String, String)> {
        let bound = |reference: &String| {
            let secret = self.secret(reference).filter(|secret| secret.hosts.has(host))?;
            Some((placeholder(reference), secret.value))
        };
        self.granted.iter().filter_map(bound).collect()
    }

    pub(crate) fn has_rule_for(&self, host: &str) -> bool {
        self.rules.iter().any(|(domains, ..)| domains.has(host))
    }

    pub(crate) fn concerns(&self, host: &str) -> bool {
        self.has_rule_for(host) || !self.bound_to(host).is_empty()
    }

    /// Changes the headers of a request to `host`, and returns the values that its answer must not show. Secrets go
    /// only to a server that `is_proved` to be that host.
    pub(crate) fn apply(
        &self,
        host: &str,
        is_proved: bool,
        headers: &mut HeaderMap,
    ) -> Result<Vec<String>, String> {
        let bound = if is_proved { self.bound_to(host) } else { Vec::new() };
        let mut hidden = Vec::from_iter(bound.iter().map(|(_, value)| value.clone()));
        let sent = headers.clone();
        for (_, value) in headers.iter_mut().filter(|(name, _)| !FIXED_HEADERS.contains(name)) {
            let Ok(text) = value.to_str() else { continue };
            let filled =
                fill_login(text, &bound).inspect(|login| hidden.push(login[BASIC.len()..].to_owned()));
            *value = to_value(&filled.unwrap_or_else(|| fill(text, &bound)))?;
        }
        for (_, name, template) in self.rules.iter().filter(|(domains, ..)| domains.has(host)) {
            let is_conditional = references(template).any(|reference| reference.starts_with(RANDOM_PREFIX));
            let is_asked_for = sent.get_all(name).iter().eq([template]);
            if is_conditional && !is_asked_for || !is_proved && references(template).next().is_some() {
                headers.remove(name);
                continue;
            }
            let resolve = |reference: &str| match self.secret(reference) {
                Some(SecretValue { value, hosts }) if hosts.0.is_empty() || hosts.has(host) => {
                    Ok((placeholder(reference), value))
                }
                _ => Err(format!(
                    "the rule for the header {name} names a secret that is gone, or is not for {host}"
                )),
            };
            let secrets = references(template).map(resolve).collect::<Result<Vec<_>, _>>()?;
            headers.insert(name, to_value(&fill(template, &secrets))?);
            hidden.extend(secrets.into_iter().map(|(_, value)| value));
        }
        Ok(hidden)
    }
}

const BASIC: &str = "Basic ";

fn to_value(text: &str) -> Result<HeaderValue, String> {
    HeaderValue::try_from(text).map_err(|_| "a secret does not fit in a header".to_owned())
}

/// In one pass, so that a value which looks like a placeholder stays as it is.
fn fill(mut text: &str, secrets: &[(String, String)]) -> String {
    let mut filled = String::new();
    while let Some((at, placeholder, value)) = secrets
        .iter()
        .filter_map(|(placeholder, value)| Some((text.find(placeholder)?, placeholder, value)))
        .min()
    {
        filled.extend([&text[..at], value]);
        text = &text[at + placeholder.len()..];
    }
    filled + text
}

/// Git and `curl -u` send a placeholder in base64.
fn fill_login(text: &str, secrets: &[(String, String)]) -> Option<String> {
    let login = String::from_utf8(STANDARD.decode(text.strip_prefix(BASIC)?).ok()?).ok()?;
    let filled = fill(&login, secrets);
    (filled != login).then(|| format!("{BASIC}{}", STANDARD.encode(filled)))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Secrets;

    impl Vault for Secrets {
        fn secret(&self, reference: &str) -> Option<SecretValue> {
            let hosts = match reference {
                "bound" | "other" => vec!["*.api.test".to_owned()],
                "free" | "v2.random" => Vec::new(),
                _ => return None,
            };
            Some(SecretValue { value: reference.to_uppercase(), hosts: Domains::parse(&hosts).unwrap() })
        }

        fn authority(&self) -> io::Result<Arc<ProxyAuthority>> {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    /// The header `a` as the server gets it.
    fn sent(rule: Option<&str>, host: &str, is_proved: bool, value: &str) -> Result<Option<String>, String> {
        let rules = BTreeMap::from_iter(
            rule.map(|rule| (host.to_owned(), [("A".to_owned(), rule.to_owned())].into())),
        );
        let variables = [placeholder("bound"), placeholder("free")];
        let injection = Injection::new(&rules, variables.iter(), Some(Arc::new(Secrets))).unwrap();
        let mut headers = HeaderMap::from_iter([(HeaderName::from_static("a"), value.parse().unwrap())]);
        injection.apply(host, is_proved, &mut headers)?;
        Ok(headers.get("a").map(|value| value.to_str().unwrap().to_owned()))
    }

    #[test]
    fn a_placeholder_is_filled_only_if_it_is_granted_and_for_that_proved_host() {
        let [bound, other, free] = ["bound", "other", "free"].map(placeholder);
        assert_eq!(
            sent(None, "x.api.test", true, &format!("a {bound}{bound}")),
            Ok(Some("a BOUNDBOUND".into()))
        );
        for (host, is_proved, value) in [
            ("x.api.test", false, &bound),
            ("api.test.evil", true, &bound),
            ("x.api.test", true, &other),
            ("x.api.test", true, &free),
        ] {
            assert_eq!(sent(None, host, is_proved, value), Ok(Some(value.clone())));
        }
        let login = |password: &str| format!("Basic {}", STANDARD.encode(format!("me:{password}")));
        assert_eq!(sent(None, "x.api.test", true, &login(&bound)), Ok(Some(login("BOUND"))));
    }

    #[test]
    fn a_rule_sets_its_header_as_e2b_does() {
        let [bound, free, random, gone] = ["bound", "free", "v2.random", "gone"].map(placeholder);
        assert_eq!(sent(Some("plain"), "a.test", false, "old"), Ok(Some("plain".into())));
        assert_eq!(sent(Some(&free), "a.test", true, "old"), Ok(Some("FREE".into())));
        assert_eq!(sent(Some(&free), "a.test", false, "old"), Ok(None));
        assert_eq!(sent(Some(&random), "a.test", true, "old"), Ok(None));
        assert_eq!(
            sent(Some(&format!(" {random}\t")), "a.test", true, &random),
            Ok(Some("V2.RANDOM".into()))
        );
        assert!(
            sent(Some(&bound), "a.test", true, "old").is_err()
                && sent(Some(&gone), "a.test", true, "old").is_err()
        );
    }
}
