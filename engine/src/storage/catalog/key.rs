//! Names each thing that the catalog has and a bucket shares.

use std::fmt;

use forkling_snapshot::CheckpointId;

/// A sandbox, a checkpoint, or a template's name and tag. Its text is part of the bucket's format.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Sandbox(String),
    Checkpoint(CheckpointId),
    Tag(String, String),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sandbox(id) => write!(f, "sandboxes/{id}"),
            Self::Checkpoint(id) => write!(f, "checkpoints/{id}"),
            Self::Tag(name, tag) => write!(f, "templates/{name}:{tag}"),
        }
    }
}

impl Key {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once('/')? {
            ("sandboxes", id) => Some(Self::Sandbox(id.to_owned())),
            ("checkpoints", id) => id.parse().ok().map(Self::Checkpoint),
            ("templates", rest) => rest.split_once(':').map(|(name, tag)| Self::Tag(name.into(), tag.into())),
            _ => None,
        }
    }

    /// Whether it is about the sandbox or checkpoint with this id, or the template with this name.
    pub fn is_of(&self, subject: &str) -> bool {
        match self {
            Self::Sandbox(id) | Self::Tag(id, _) => id == subject,
            Self::Checkpoint(id) => subject.parse() == Ok(*id),
        }
    }

    /// A tag can be given again after its removal. An id never comes back.
    pub fn is_tag(&self) -> bool {
        matches!(self, Self::Tag(..))
    }
}
