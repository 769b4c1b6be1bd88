//! Names each thing that the catalog has and a bucket shares.

use derive_more::Display;
use forkling_snapshot::CheckpointId;

/// A sandbox, a checkpoint, or a template's name and tag. Its text is part of the bucket's format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
pub(crate) enum Key {
    #[display("sandboxes/{_0}")]
    Sandbox(String),
    #[display("checkpoints/{_0}")]
    Checkpoint(CheckpointId),
    #[display("templates/{_0}:{_1}")]
    Tag(String, String),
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
