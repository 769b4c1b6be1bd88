//! Values that the egress proxy puts into a sandbox's requests, and that the guest never has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A secret's next value. What else is left out stays as it is.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema, derive_more::Debug)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SecretOptions {
    /// It is never shown.
    #[debug(skip)]
    pub value: String,
    /// The domains that may get it, such as `api.example.com` or `*.example.com`. With none, only a sandbox's header
    /// rules send it.
    pub hosts: Option<Vec<String>>,
    /// The caller's own notes.
    pub metadata: Option<BTreeMap<String, String>>,
    /// For a new secret: gives it a placeholder that cannot be guessed from its name.
    pub randomized_placeholder: bool,
}

/// Describes a secret.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SecretInfo {
    /// Starts with `sec_`.
    pub id: String,
    /// In lower case.
    pub name: String,
    /// Stands for the value. A sandbox that has it in one of its variables may use the secret.
    pub placeholder: String,
    /// Whether that is random.
    pub randomized_placeholder: bool,
    /// The domains that may get it.
    pub hosts: Vec<String>,
    /// The caller's own notes.
    pub metadata: BTreeMap<String, String>,
    /// Counts its values, from 1.
    pub version: u64,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// When it got its present value.
    pub updated_at: String,
}
