//! Answers the questions of peers.

use serde::Serialize;

use crate::cluster::Question;
use crate::engine::Engine;
use crate::sandbox::Named;
use crate::storage::Key;
use crate::{Project, Result, State};

fn encode(answer: Result<impl Serialize>) -> Vec<u8> {
    serde_json::to_vec(&answer).expect("plain data always encodes")
}

impl Engine {
    /// The answer to what a peer has sent through its [`Transport`](crate::Transport).
    #[doc(hidden)]
    pub fn answer(&self, question: &[u8]) -> Vec<u8> {
        let unknown = |error| {
            invalid!("this daemon does not know that question, and may be of another release: {error}")
        };
        let answered =
            serde_json::from_slice(question).map_err(unknown).and_then(|question| self.try_answer(question));
        answered.unwrap_or_else(|error| encode(Err::<(), _>(error)))
    }

    /// Whether a drain should wait for the answer to that question.
    #[doc(hidden)]
    pub fn starts_guests(question: &[u8]) -> bool {
        matches!(serde_json::from_slice(question), Ok(Question::Fork { .. } | Question::TakeOver { .. }))
    }

    /// For a daemon that has just found its peers. Either side may have changed a key before the other knew it.
    #[doc(hidden)]
    pub fn greet_peers(&self) {
        let Some(in_fleet) = &self.sandboxes.team.in_fleet else { return };
        in_fleet.documents.fleet.ask_all::<()>(&Question::ReadDocuments);
        // It is tried again every few seconds.
        let _ = in_fleet.documents.sync();
    }

    fn try_answer(&self, question: Question) -> Result<Vec<u8>> {
        let team = &self.sandboxes.team;
        let in_fleet = team.in_fleet.as_ref().ok_or_else(|| failed!("this daemon is in no fleet"))?;
        // Whoever asks is better off with a failure now than after all retries.
        if matches!(question, Question::News { .. } | Question::ShipEvents { .. } | Question::ReadDocuments) {
            self.sandboxes.ownership.check_in_touch()?;
        }
        Ok(match question {
            Question::Find { project, id, publish } => encode(self.find_unpublished(project, &id, publish)),
            Question::News { project } => encode(self.replicator.news(project.as_ref())),
            Question::ShipEvents { project } => encode(in_fleet.events.ship(Some(&project))),
            Question::SaveUsage => encode(self.sandboxes.save_usage()),
            Question::ReadDocuments => encode(in_fleet.documents.sync()),
            Question::Guests { project } => {
                encode(Ok(team.quotas.guests_before(&project, None, || self.sandboxes.running_of(&project))))
            }
            Question::CountRequest { project } => encode(team.count_request_here(&project)),
            Question::Usage { project } => {
                let usages = self.in_project(&project)?.usages_here()?.into_iter();
                encode(Ok(Vec::from_iter(usages.filter(|(id, _)| self.has_latest_of(id.as_str())))))
            }
            Question::Stats { project } => {
                let mut stats = self.sandboxes.stats(&project)?;
                stats.retain(|row| row.state == State::Running || self.has_latest_of(row.id.as_str()));
                encode(Ok(stats))
            }
            Question::CanStart { id } => encode(self.check_can_start(&id)),
            Question::Seed { project, id } => {
                let own = self.in_project(&project)?;
                encode(own.seed_of(&self.replicator.find_to_read(&project, &id)?.named).map(|(seed, _)| seed))
            }
            Question::Fork { actor, seed, options } => {
                encode(self.in_project(&seed.record.project)?.acting_as(&actor).fork_share(&seed, *options))
            }
            Question::StartClock { project, id, timeout } => {
                encode(self.in_project(&project)?.start_clock(&id, timeout))
            }
            Question::TakeOver { id } => encode(self.take_over(&id)),
            Question::Remove { actor, project, id } => encode(
                self.in_project(&project)?
                    .acting_as(&actor)
                    .remove_found(self.replicator.find_anywhere(&project, &id)?, &id),
            ),
        })
    }

    /// Whether this daemon runs the sandbox, or was the last to.
    fn has_latest_of(&self, id: &str) -> bool {
        let Some((fleet, cluster)) = self.fleet() else { return true };
        let entry = cluster.records.latest(&Key::Sandbox(id.to_owned()));
        entry.is_none_or(|entry| entry.daemon.as_ref() == Some(&fleet.daemon))
    }

    fn find_unpublished(&self, project: Option<Project>, id: &str, publish: bool) -> Result<bool> {
        let registry = &self.sandboxes.registry;
        let project = project.or_else(|| registry.project_of(id)).unwrap_or_default();
        let Some(found) = registry.exactly(&project, id) else { return Ok(false) };
        if publish {
            if let Named::Checkpoint(checkpoint) = &found {
                self.sandboxes.while_durable(checkpoint, || Ok(()))?;
            }
            self.replicator.push(format_args!("{id} is"), |key| key.is_of(id))?;
        }
        Ok(true)
    }
}
