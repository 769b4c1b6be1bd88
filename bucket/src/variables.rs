//! The environment variables that say how to reach a store.

use std::collections::BTreeMap;

pub(crate) type Variables = BTreeMap<String, String>;

pub(crate) fn is_on(setting: Option<impl AsRef<str>>) -> bool {
    setting.is_some_and(|value| ["true", "1"].contains(&value.as_ref().to_lowercase().as_str()))
}
