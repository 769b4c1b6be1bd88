//! The calls on events and webhooks.

use std::time::{Duration, Instant};

use super::Engine;
use crate::storage::Stream;
use crate::{EventInfo, EventOptions, Result, WebhookInfo, WebhookOptions};

const MAX_EVENTS: usize = 1000;
const MAX_WAIT_MS: u64 = 60_000;

impl EventOptions {
    /// Refuses what passes a limit.
    pub fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_EVENTS).contains(&self.limit),
            invalid!("ask for 1 to {MAX_EVENTS} events at a time")
        );
        ensure!(self.wait_ms <= MAX_WAIT_MS, invalid!("a wait for events takes at most a minute"));
        Ok(())
    }
}

impl Engine {
    /// The project's events. To follow them, ask again with the last one's `sequence` and a wait.
    pub fn events(&self, options: &EventOptions) -> Result<Vec<EventInfo>> {
        options.check()?;
        let catalog = &self.storage.catalog;
        let deadline = Instant::now() + Duration::from_millis(options.wait_ms);
        let in_fleet = self.sandboxes.team.in_fleet.as_ref().filter(|in_fleet| in_fleet.is_in_touch());
        let stream = Stream { project: self.project.clone(), is_of_network: options.network };
        loop {
            in_fleet.iter().try_for_each(|in_fleet| in_fleet.events.copy(&stream))?;
            let seen = catalog.event_signal.count();
            let events = catalog.events(&self.project, options)?;
            if !events.is_empty() || Instant::now() >= deadline || !catalog.event_signal.wait(seen, deadline)
            {
                return Ok(events);
            }
        }
    }

    /// In a fleet, has every daemon put its events so far where [`Self::events`] finds them.
    pub fn gather_events(&self, options: &EventOptions) -> Result<()> {
        let stream = Stream { project: self.project.clone(), is_of_network: options.network };
        let in_fleet = self.sandboxes.team.in_fleet.as_ref().filter(|in_fleet| in_fleet.is_in_touch());
        in_fleet.map_or(Ok(()), |in_fleet| in_fleet.gather_events(&stream))
    }

    /// `listener` is called after each new event of any project. It must not wait, nor use the engine.
    pub fn on_event(&self, listener: impl Fn() + Send + Sync + 'static) {
        self.storage.catalog.event_signal.listen(listener);
    }

    /// Has the project's later events posted to an address.
    pub fn create_webhook(&self, options: WebhookOptions) -> Result<WebhookInfo> {
        let _actor = self.act();
        self.sandboxes.team.webhooks.put(&self.project, None, options)
    }

    /// Changes a webhook, also for the events that it has yet to get.
    pub fn update_webhook(&self, id: &str, options: WebhookOptions) -> Result<WebhookInfo> {
        let _actor = self.act();
        self.sandboxes.team.webhooks.put(&self.project, Some(id), options)
    }

    /// Every webhook, oldest first.
    pub fn webhooks(&self) -> Vec<WebhookInfo> {
        self.sandboxes.team.webhooks.list(&self.project)
    }

    /// The webhook with this id.
    pub fn webhook(&self, id: &str) -> Result<WebhookInfo> {
        self.sandboxes.team.webhooks.find(&self.project, id)
    }

    /// Removes a webhook.
    pub fn remove_webhook(&self, id: &str) -> Result<()> {
        let _actor = self.act();
        self.sandboxes.team.webhooks.remove(&self.project, id)
    }
}
