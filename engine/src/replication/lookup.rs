//! Finds the record that a reference stands for, with as few requests as can be.

use super::follow::Follower;
use crate::cluster::Question;
use crate::sandbox::Named;
use crate::storage::Key;
use crate::{Project, Result};

impl Follower {
    /// The keys that `reference` may stand for: its own if it has the form of an id, and then that of the name's claim.
    /// Returns the first for which `is_it` is true.
    pub fn first_key(
        &self,
        project: &Project,
        reference: &str,
        mut is_it: impl FnMut(&Key) -> Result<bool>,
    ) -> Result<Option<Key>> {
        if let Some(key) = Key::of_id(reference)
            && is_it(&key)?
        {
            return Ok(Some(key));
        }
        let claimed = self.puller.cluster.records.claim_of(project, reference)?.and_then(|claim| claim.key());
        let Some(key) = claimed else { return Ok(None) };
        Ok(is_it(&key)?.then_some(key))
    }

    /// Brings up to date what has exactly this id or name.
    pub fn pull_exactly(&self, project: &Project, reference: &str) -> Result<()> {
        let (puller, registry) = (&self.puller, &self.puller.sandboxes.registry);
        match registry.exactly(project, reference) {
            Some(Named::Sandbox(sandbox)) if sandbox.is_running() => return Ok(()),
            Some(Named::Checkpoint(checkpoint)) if checkpoint.id() == reference => return Ok(()),
            Some(found) => puller.pull(&found.key())?,
            None => {}
        }
        let is_here = || registry.exactly(project, reference).is_some();
        if is_here() {
            return Ok(());
        }
        let pull = |key: &Key| {
            puller.pull(key)?;
            if puller.cluster.records.latest(key).is_none()
                && self.ask_peers_for(Some(project), key, true).is_some()
            {
                puller.pull(key)?;
            }
            if !is_here() && puller.cluster.records.known(key).is_some() {
                puller.give_names()?;
            }
            Ok(is_here())
        };
        self.first_key(project, reference, pull).map(drop)
    }

    /// The same, or else what has an id that starts so.
    pub fn pull_any(&self, project: &Project, reference: &str) -> Result<()> {
        let sandboxes = &self.puller.sandboxes;
        let registry = &sandboxes.registry;
        let runs_here =
            matches!(registry.find(project, reference), Ok(Named::Sandbox(found)) if found.is_running());
        if runs_here && sandboxes.ownership.check_in_touch().is_err() {
            return Ok(());
        }
        self.pull_exactly(project, reference)?;
        if registry.exactly(project, reference).is_some() {
            return Ok(());
        }
        // Two are enough to refuse it as ambiguous.
        self.heard_from(project, reference)?.iter().take(2).try_for_each(|key| self.puller.pull(key))?;
        registry.find(project, reference).map_or(Ok(()), |found| self.pull_exactly(project, &found.id()))
    }

    /// The project's records that are only heard of, and whose ids start with `prefix`.
    pub fn heard_from(&self, project: &Project, prefix: &str) -> Result<Vec<Key>> {
        let may_start_an_id = !prefix.is_empty() && prefix.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !may_start_an_id || Key::of_id(prefix).is_some() {
            return Ok(Vec::new());
        }
        self.refresh(Some(project))?;
        let records = &self.puller.cluster.records;
        Ok(records.heard(prefix, |key, entry| (entry.body.project()? == *project).then(|| key.clone())))
    }

    /// The peer that has made `key`, which the bucket does not have yet.
    pub fn ask_peers_for(&self, project: Option<&Project>, key: &Key, publish: bool) -> Option<String> {
        let question = Question::Find { project: project.cloned(), id: key.id()?, publish };
        let answers = self.puller.cluster.session.fleet.as_ref()?.ask_all::<bool>(&question);
        answers.into_iter().find_map(|(daemon, found)| found.then_some(daemon))
    }

    /// Hears of all that other daemons have told their callers of. Without peers, that is all that they have published.
    pub fn refresh(&self, project: Option<&Project>) -> Result<()> {
        if let Some(fleet) = &self.puller.cluster.session.fleet {
            let news = fleet.ask_all(&Question::News { project: project.cloned() });
            self.hear_batches(news.into_iter().map(|(_, batch)| batch).collect())?;
        }
        self.follow()
    }
}
