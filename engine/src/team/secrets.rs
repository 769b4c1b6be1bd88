//! Secrets, and the proxy's authority. A value leaves this module only for the egress proxy.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use forkling_net::{Domains, ProxyAuthority, RANDOM_PREFIX, SecretValue, Vault, placeholder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::documents::{Documents, Keeper, key_in};
use crate::util::{random_bytes, rfc3339};
use crate::{Error, EventInfo, Project, Result, SecretInfo, SecretOptions};

const MAX_SECRETS: usize = 1000;
const MAX_NAME: usize = 128;
const MAX_VALUE: usize = 16 << 10;
const MAX_NOTES: usize = 8 << 10;
const ID_PREFIX: &str = "sec_";

#[derive(Serialize, Deserialize)]
struct StoredSecret {
    info: SecretInfo,
    value: String,
}

pub(crate) struct Secrets {
    all: Documents<StoredSecret>,
    /// One document, with its key and its certificate.
    stored_authority: Documents<[String; 2]>,
    authority: Mutex<Option<Arc<ProxyAuthority>>>,
}

fn event(project: &Project, kind: &str, info: &SecretInfo) -> Option<EventInfo> {
    Some(EventInfo::new(project, kind, &info.id, Some(&info.name)))
}

/// The rules for names are E2B's.
fn check(name: &str, SecretOptions { value, hosts, metadata, .. }: &SecretOptions) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    ensure!(
        is_plain && (1..=MAX_NAME).contains(&name.len()) && !name.starts_with(ID_PREFIX),
        invalid!(
            "{name:?} cannot be a secret's name: use up to {MAX_NAME} letters, digits, '_' and '-', not starting with {ID_PREFIX}"
        )
    );
    ensure!((1..=MAX_VALUE).contains(&value.len()), invalid!("a secret's value has 1 to {MAX_VALUE} bytes"));
    let fits_a_header = !value.contains(|c: char| c.is_control() && c != '\t');
    ensure!(
        fits_a_header,
        invalid!(
            "a secret's value goes into a header, so it cannot have a line break or another control character"
        )
    );
    Domains::parse(hosts.as_deref().unwrap_or_default()).map_err(Error::invalid)?;
    let notes =
        metadata.iter().flatten().flat_map(|(name, value)| [name, value]).chain(hosts.iter().flatten());
    ensure!(
        notes.map(String::len).sum::<usize>() <= MAX_NOTES,
        invalid!("a secret's hosts and metadata may take 8 KiB")
    );
    Ok(())
}

impl Secrets {
    pub(super) fn load(keeper: &Keeper) -> Result<Self> {
        let stored_authority = Documents::load(keeper, "authority")?;
        Ok(Self { all: Documents::load(keeper, "secret")?, stored_authority, authority: Mutex::default() })
    }

    /// By name.
    pub fn list(&self, project: &Project) -> Vec<SecretInfo> {
        self.all.of(project).iter().map(|stored| stored.info.clone()).collect()
    }

    /// By its id, or its name in any case.
    pub fn find(&self, project: &Project, reference: &str) -> Result<SecretInfo> {
        let by_name = self.all.get(&key_in(project, &reference.to_ascii_lowercase()));
        let found =
            by_name.or_else(|| self.all.of(project).into_iter().find(|stored| stored.info.id == reference));
        let missing =
            || Error::not_found(format!("there is no secret {reference:?}; `forkling secret ls` lists them"));
        Ok(found.ok_or_else(missing)?.info.clone())
    }

    pub fn create(&self, project: &Project, name: &str, options: SecretOptions) -> Result<SecretInfo> {
        let name = name.to_ascii_lowercase();
        check(&name, &options)?;
        let editor = self.all.edit()?;
        ensure!(self.find(project, &name).is_err(), conflict!("the secret {name} exists"));
        ensure!(
            self.all.of(project).len() < MAX_SECRETS,
            invalid!("a project has at most {MAX_SECRETS} secrets")
        );
        let SecretOptions { value, hosts, metadata, randomized_placeholder } = options;
        let random = || hex::encode(random_bytes::<16>());
        let now = rfc3339(SystemTime::now());
        let info = SecretInfo {
            id: format!("{ID_PREFIX}{}", random()),
            placeholder: placeholder(&if randomized_placeholder {
                format!("{RANDOM_PREFIX}{}", random())
            } else {
                name.clone()
            }),
            name,
            randomized_placeholder,
            hosts: hosts.unwrap_or_default(),
            metadata: metadata.unwrap_or_default(),
            version: 1,
            created_at: now.clone(),
            updated_at: now,
        };
        let stored = StoredSecret { info: info.clone(), value };
        editor
            .put(&key_in(project, &info.name), Some(stored), event(project, "secret.created", &info))
            .map(|()| info)
    }

    pub fn update(&self, project: &Project, reference: &str, options: SecretOptions) -> Result<SecretInfo> {
        let editor = self.all.edit()?;
        let mut info = self.find(project, reference)?;
        check(&info.name, &options)?;
        info.hosts = options.hosts.unwrap_or(info.hosts);
        info.metadata = options.metadata.unwrap_or(info.metadata);
        info.version += 1;
        info.updated_at = rfc3339(SystemTime::now());
        let stored = StoredSecret { info: info.clone(), value: options.value };
        editor
            .put(&key_in(project, &info.name), Some(stored), event(project, "secret.updated", &info))
            .map(|()| info)
    }

    pub fn remove(&self, project: &Project, reference: &str) -> Result<()> {
        let editor = self.all.edit()?;
        let info = self.find(project, reference)?;
        editor.put(&key_in(project, &info.name), None, event(project, "secret.removed", &info))
    }

    /// It is made at first use.
    pub fn authority(&self) -> Result<Arc<ProxyAuthority>> {
        let mut authority = self.authority.lock();
        if let Some(authority) = &*authority {
            return Ok(authority.clone());
        }
        if self.stored_authority.get("").is_none() {
            let editor = self.stored_authority.edit()?;
            if self.stored_authority.get("").is_none() {
                let made = editor.put("", Some(ProxyAuthority::generate().map_err(Error::failed)?), None);
                drop(editor);
                // Another daemon may have been first.
                made.or_else(|error| {
                    self.stored_authority
                        .edit()
                        .ok()
                        .and(self.stored_authority.get(""))
                        .map(drop)
                        .ok_or(error)
                })?;
            }
        }
        let stored = self.stored_authority.get("").ok_or_else(|| failed!("the proxy's authority is gone"))?;
        let stored = (*stored).clone();
        Ok(authority.insert(ProxyAuthority::new(stored).map_err(Error::failed)?.into()).clone())
    }

    pub fn vault(self: &Arc<Self>, project: &Project) -> Arc<dyn Vault> {
        Arc::new(ProjectVault(self.clone(), project.clone()))
    }
}

struct ProjectVault(Arc<Secrets>, Project);

impl Vault for ProjectVault {
    fn secret(&self, reference: &str) -> Option<SecretValue> {
        let Self(secrets, project) = self;
        let candidates = match reference.starts_with(RANDOM_PREFIX) {
            true => secrets.all.of(project),
            false => Vec::from_iter(secrets.all.get(&key_in(project, &reference.to_ascii_lowercase()))),
        };
        let wanted = placeholder(reference);
        let stored =
            candidates.into_iter().find(|stored| stored.info.placeholder.eq_ignore_ascii_case(&wanted))?;
        Some(SecretValue { value: stored.value.clone(), hosts: Domains::parse(&stored.info.hosts).ok()? })
    }

    fn authority(&self) -> io::Result<Arc<ProxyAuthority>> {
        self.0.authority().map_err(io::Error::other)
    }
}
