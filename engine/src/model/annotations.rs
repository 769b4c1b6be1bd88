//! What a search notes on a sandbox or a checkpoint: labels, a score and output.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::Settings;

/// A change to those notes. What is left out stays as it is, and `null` removes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Annotations {
    /// Forks and checkpoints inherit them.
    pub labels: BTreeMap<String, Option<String>>,
    /// How good the state is. Higher is better.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub score: Option<Option<f64>>,
    /// What led to the state, in at most 16 KiB.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub output: Option<Option<String>>,
}

/// Tells `null` from a field that is left out.
fn present<'a, T: Deserialize<'a>, D: Deserializer<'a>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

impl Annotations {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        for (name, value) in &self.labels {
            match value {
                Some(value) => settings.metadata.insert(name.clone(), value.clone()),
                None => settings.metadata.remove(name),
            };
        }
        settings.score = self.score.unwrap_or(settings.score);
        if let Some(output) = &self.output {
            settings.output.clone_from(output);
        }
    }

    /// `settings` with these changes, unless that is refused.
    pub(crate) fn applied_to(&self, mut settings: Settings) -> crate::Result<Settings> {
        if *self != Self::default() {
            self.apply(&mut settings);
            settings.check()?;
        }
        Ok(settings)
    }
}

/// Whether there is a label for `wanted`, which is `NAME=VALUE`, or `NAME` for any value.
pub(crate) fn has_label(labels: &BTreeMap<String, String>, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((name, value)) => labels.get(name).is_some_and(|own| own == value),
        None => labels.contains_key(wanted),
    }
}
