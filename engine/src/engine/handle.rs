//! A handle on the engine, which acts in one project and for one actor.

use std::ops::Deref;
use std::sync::Arc;

use super::parts::Parts;
use crate::model::{Cause, CauseGuard};
use crate::{Project, Result};

/// Owns a home and runs its sandboxes. A sandbox or checkpoint is named by its id, its name or the start of its id.
///
/// A handle is cheap to clone. Dropping the last without [`Engine::shut_down`] leaves running sandboxes interrupted, as
/// a crash does.
#[derive(Clone)]
pub struct Engine {
    parts: Arc<Parts>,
    pub(super) project: Project,
    actor: Arc<str>,
}

#[doc(hidden)]
impl Deref for Engine {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl Engine {
    pub(super) fn new(parts: Parts) -> Self {
        Self { parts: parts.into(), project: Project::default(), actor: "library".into() }
    }

    /// A handle that sees and makes only what belongs to `project`. Calls on the home as a whole, such as
    /// [`Self::collect`] and [`Self::shut_down`], are the same through any handle.
    pub fn in_project(&self, project: &Project) -> Result<Self> {
        let project = self.sandboxes.team.projects.find(project)?.name;
        Ok(Self { project, ..self.clone() })
    }

    /// A handle whose events name `actor`, and not `library`.
    #[must_use]
    pub fn acting_as(&self, actor: &str) -> Self {
        Self { actor: actor.into(), ..self.clone() }
    }

    /// The project that it acts in.
    pub fn project(&self) -> &Project {
        &self.project
    }

    pub(super) fn actor(&self) -> &str {
        &self.actor
    }

    /// Comes first in each call that can have an event.
    pub(super) fn act(&self) -> CauseGuard {
        Cause::actor(&self.actor)
    }
}
