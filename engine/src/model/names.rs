//! Ids and names of sandboxes, checkpoints and templates.

use derive_more::Display;
use forkling_image::Image as DefaultDisk;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::util::random_bytes;
use crate::{Error, Result};

/// The template of a sandbox that names none.
pub const DEFAULT_TEMPLATE: &str = "code-interpreter-v1";
/// The probe guest: no Linux and no agent, only commands on its serial port.
pub const PROBE_TEMPLATE: &str = "probe";
/// The tag that a template's bare name stands for.
pub const DEFAULT_TAG: &str = "default";

const MAX_NAME: usize = 63;

/// Twenty lower-case letters and digits, so that it can be part of a host name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display)]
#[serde(transparent)]
pub struct SandboxId(pub(crate) String);

impl SandboxId {
    pub(crate) fn random() -> Self {
        const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
        Self(random_bytes::<20>().iter().map(|byte| char::from(DIGITS[usize::from(byte % 32)])).collect())
    }

    pub(crate) fn is_one(text: &str) -> bool {
        text.len() == 20 && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        && name.len() <= MAX_NAME;
    allowed.then_some(()).ok_or_else(|| {
        invalid!(
            "{name:?} cannot be a name: use up to {MAX_NAME} letters, digits, '.', '_' and '-', \
             starting with a letter or digit"
        )
    })
}

/// Splits `NAME[:TAG]`, where the name may be `NAMESPACE/NAME`.
pub fn split_template(reference: &str) -> Result<(&str, Option<&str>)> {
    let (name, tag) = reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)));
    name.splitn(2, '/').chain(tag).try_for_each(check_name).map(|()| (name, tag))
}

/// The disk of a template, or `None` for the probe.
pub(crate) fn image_of(template: &str) -> Result<Option<DefaultDisk>> {
    match DefaultDisk::from_name(template) {
        None if template != PROBE_TEMPLATE => Err(Error::no_template(template)),
        image => Ok(image),
    }
}

/// Whether a template of this name comes with Forkling. A user's own `docker` or `desktop` takes that one's place.
pub fn is_built_in(template: &str) -> bool {
    image_of(template).is_ok()
}

/// Whether no build may have the name.
pub fn is_reserved(template: &str) -> bool {
    image_of(template).is_ok_and(|image| image.is_none_or(|image| DefaultDisk::USUAL.contains(&image)))
}
