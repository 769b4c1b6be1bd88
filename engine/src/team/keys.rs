//! Keys. Each has 160 random bits, so a quick hash is as safe to store as a slow one.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::documents::{Documents, Keeper};
use crate::util::{random_bytes, rfc3339};
use crate::{Error, EventInfo, KeyInfo, KeyOptions, NewKey, Project, Result, check_name};

const MAX_KEYS: usize = 1000;
/// A key's id is this much of the start of its hash.
const ID_LEN: usize = 16;

#[derive(Serialize, Deserialize)]
struct StoredKey {
    info: KeyInfo,
    hash: String,
}

pub(crate) struct Keys(Documents<StoredKey>);

fn event(kind: &str, info: &KeyInfo) -> Option<EventInfo> {
    Some(EventInfo::new(&info.project, kind, &info.id, Some(&info.name)))
}

impl Keys {
    pub(super) fn load(keeper: &Keeper) -> Result<Self> {
        Documents::load(keeper, "key").map(Self)
    }

    pub fn authenticate(&self, key: &[u8]) -> Option<KeyInfo> {
        let hash = blake3::hash(key);
        let stored = self.0.get(&hash.to_hex()[..ID_LEN])?;
        (stored.hash.parse::<blake3::Hash>().ok()? == hash).then(|| stored.info.clone())
    }

    pub fn by_id(&self, id: &str) -> Option<KeyInfo> {
        self.0.get(id).map(|stored| stored.info.clone())
    }

    /// Oldest first.
    pub fn list(&self, project: &Project) -> Vec<KeyInfo> {
        let own = self.0.all().into_iter().filter(|stored| stored.info.project == *project);
        let mut keys = Vec::from_iter(own.map(|stored| stored.info.clone()));
        keys.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        keys
    }

    pub fn create(&self, project: &Project, KeyOptions { name, role }: KeyOptions) -> Result<NewKey> {
        check_name(&name)?;
        let editor = self.0.edit()?;
        let others = self.list(project);
        let is_free = name != KeyInfo::HOME && others.iter().all(|other| other.name != name);
        ensure!(is_free, conflict!("the name {name} belongs to a key; revoke it or choose another name"));
        ensure!(
            others.len() < MAX_KEYS,
            invalid!("a project has at most {MAX_KEYS} keys; revoke some first")
        );
        // The E2B SDKs accept only keys of this form.
        let key = format!("e2b_{}", hex::encode(random_bytes::<20>()));
        let hash = blake3::hash(key.as_bytes()).to_string();
        let id = hash[..ID_LEN].to_owned();
        let info =
            KeyInfo { id, name, project: project.clone(), role, created_at: rfc3339(SystemTime::now()) };
        editor.put(&info.id, Some(StoredKey { info: info.clone(), hash }), event("key.created", &info))?;
        Ok(NewKey { info, key })
    }

    pub fn revoke(&self, project: &Project, reference: &str) -> Result<()> {
        let editor = self.0.edit()?;
        let advice = "to replace the home's key, run `forkling stop` and delete its `key` file";
        ensure!(reference != KeyInfo::HOME || !project.is_default(), invalid!("{advice}"));
        let found =
            self.list(project).into_iter().find(|info| info.id == reference || info.name == reference);
        let info = found.ok_or_else(|| {
            Error::not_found(format!("there is no key {reference:?}; `forkling key ls` lists them"))
        })?;
        editor.put(&info.id, None, event("key.revoked", &info))
    }
}
