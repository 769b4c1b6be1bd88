//! The projects and their quotas.

use super::documents::{Documents, Keeper};
use crate::{Error, EventInfo, Project, ProjectInfo, Quota, Result};

const MAX_PROJECTS: usize = 10_000;

/// The default project has a document only once it has had a quota.
pub(crate) struct Projects(Documents<ProjectInfo>);

/// It goes to the operator's log.
fn event(kind: &str, project: &Project) -> Option<EventInfo> {
    Some(EventInfo::new(&Project::default(), kind, project.as_str(), None))
}

impl Projects {
    pub(super) fn load(keeper: &Keeper) -> Result<Self> {
        Documents::load(keeper, "project").map(Self)
    }

    pub fn quota(&self, project: &Project) -> Quota {
        self.0.get(project.as_str()).map(|info| info.quota).unwrap_or_default()
    }

    pub fn find(&self, project: &Project) -> Result<ProjectInfo> {
        let exists = project.is_default() || self.0.get(project.as_str()).is_some();
        ensure!(
            exists,
            Error::not_found(format!("there is no project {project}; `forkling project ls` lists them"))
        );
        Ok(ProjectInfo { name: project.clone(), quota: self.quota(project) })
    }

    /// The default one, and then the others by name.
    pub fn list(&self) -> Vec<ProjectInfo> {
        let others =
            self.0.all().into_iter().filter(|info| !info.name.is_default()).map(|info| (*info).clone());
        self.find(&Project::default()).into_iter().chain(others).collect()
    }

    pub fn create(&self, name: &Project, quota: Quota) -> Result<ProjectInfo> {
        let editor = self.0.edit()?;
        ensure!(self.find(name).is_err(), conflict!("the project {name} exists"));
        ensure!(self.0.all().len() < MAX_PROJECTS, invalid!("a home holds at most {MAX_PROJECTS} projects"));
        let info = ProjectInfo { name: name.clone(), quota };
        editor.put(name.as_str(), Some(info.clone()), event("project.created", name)).map(|()| info)
    }

    pub fn set_quota(&self, name: &Project, quota: Quota) -> Result<ProjectInfo> {
        let editor = self.0.edit()?;
        let info = ProjectInfo { quota, ..self.find(name)? };
        editor.put(name.as_str(), Some(info.clone()), event("project.updated", name)).map(|()| info)
    }

    pub fn remove(&self, name: &Project) -> Result<()> {
        self.0.edit()?.put(name.as_str(), None, event("project.removed", name))
    }
}
