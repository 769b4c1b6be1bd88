//! Posts events to webhooks, in order and at least once. Each keeps its place in the log, so a restart loses none.
//!
//! In a fleet each falls to one daemon, and its place is an object of its own, so that it changes no document.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use forkling_net::Url;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::documents::{Documents, Keeper, encode, key_in, parse};
use super::in_fleet::InFleet;
use super::webhook_format::{all_types, body, signature, team_id};
use crate::runtime::Runtime;
use crate::storage::{Catalog, Stream};
use crate::util::{BackgroundTask, random_bytes, random_uuid, rfc3339};
use crate::{Egress, Error, EventInfo, EventOptions, Project, Result, WebhookInfo, WebhookOptions};

const MAX_WEBHOOKS: usize = 16;
const MAX_TEXT: usize = 4096;
/// Lets a guest that has just started answer first.
const DELAY: Duration = Duration::from_millis(20);
/// How often a fleet's daemon looks for the events of others.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const PLACES: &str = "webhooks";
/// A retry comes after as long as the webhook has been failing, within these.
const RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(300)];
/// Once it has failed for this long, events that are this old get one more try each.
const PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Serialize, Deserialize)]
struct StoredWebhook {
    project: Project,
    info: WebhookInfo,
    secret: String,
    /// The sequence of the last event that it is done with.
    place: u64,
}

impl StoredWebhook {
    fn key(&self) -> String {
        key_in(&self.project, &self.info.id)
    }

    fn event(&self, kind: &str) -> Option<EventInfo> {
        Some(EventInfo::new(&self.project, kind, &self.info.id, Some(&self.info.name)))
    }
}

fn main_stream(project: &Project) -> Stream {
    Stream { project: project.clone(), is_of_network: false }
}

/// The events of a home that joins a fleet get new sequences, and so its webhooks need new places.
fn renumber(catalog: &Catalog, in_fleet: &InFleet) -> Result<()> {
    let mut waiting = Vec::new();
    for (key, json) in catalog.documents("webhook")? {
        let stored = parse::<StoredWebhook>("webhook", &key, &json)?;
        let outbox = catalog.outbox(&main_stream(&stored.project), usize::MAX)?;
        // An empty one has been shipped before, by a daemon that ended here.
        if !outbox.is_empty() {
            waiting.push((outbox.into_iter().find(|event| event.sequence > stored.place), stored));
        }
    }
    for (next, stored) in waiting {
        let stream = main_stream(&stored.project);
        in_fleet.gather_events(&stream)?;
        let sequence = next.map(|event| catalog.sequence_of(&stream, &event.id)).transpose()?.flatten();
        let place = sequence.map_or_else(|| catalog.last_event(&stream), |sequence| Ok(sequence - 1))?;
        let json = encode(&StoredWebhook { place, ..StoredWebhook::clone(&stored) });
        catalog.write_freeing(|change| change.put_document("webhook", &stored.key(), Some(&json)))?;
    }
    Ok(())
}

#[derive(Default)]
struct Progress {
    is_busy: bool,
    /// Whether events have come while it was busy.
    has_more: bool,
    failure: Option<Failure>,
    /// In a fleet, its place when this daemon last delivered to it.
    place: u64,
}

struct Failure {
    why: String,
    since: Instant,
    retry_at: Instant,
}

pub(crate) struct Webhooks {
    all: Documents<StoredWebhook>,
    catalog: Arc<Catalog>,
    runtime: Arc<Runtime>,
    in_fleet: Option<Arc<InFleet>>,
    /// The addresses that are not public, and that they may reach all the same.
    private: Egress,
    /// By key.
    progress: Mutex<HashMap<String, Progress>>,
    dispatcher: BackgroundTask,
}

impl Webhooks {
    pub(super) fn load(
        keeper: &Keeper,
        runtime: &Arc<Runtime>,
        in_fleet: Option<Arc<InFleet>>,
        private: Egress,
    ) -> Result<Self> {
        in_fleet.iter().try_for_each(|in_fleet| renumber(&keeper.catalog, in_fleet))?;
        Ok(Self {
            all: Documents::load(keeper, "webhook")?,
            catalog: keeper.catalog.clone(),
            in_fleet,
            runtime: runtime.clone(),
            private,
            progress: Mutex::default(),
            dispatcher: BackgroundTask::default(),
        })
    }

    pub fn start(self: &Arc<Self>) -> Result<()> {
        let weak = Arc::downgrade(self);
        self.catalog.event_signal.listen(move || {
            weak.upgrade()
                .iter()
                .filter(|webhooks| !webhooks.all.is_empty())
                .for_each(|webhooks| webhooks.dispatcher.request());
        });
        let webhooks = self.clone();
        self.dispatcher.start("webhooks", DELAY, move || webhooks.dispatch()).map_err(Error::failed)?;
        self.dispatcher.request();
        Ok(())
    }

    pub fn stop(&self) {
        self.dispatcher.stop();
    }

    fn describe(&self, stored: &StoredWebhook) -> WebhookInfo {
        if self.in_fleet.is_some() {
            return stored.info.clone();
        }
        let progress = self.progress.lock();
        let failure =
            progress.get(&stored.key()).and_then(|progress| Some(progress.failure.as_ref()?.why.clone()));
        WebhookInfo { failure, ..stored.info.clone() }
    }

    /// Oldest first.
    pub fn list(&self, project: &Project) -> Vec<WebhookInfo> {
        let mut all = Vec::from_iter(self.all.of(project).iter().map(|stored| self.describe(stored)));
        all.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        all
    }

    fn stored(&self, project: &Project, id: &str) -> Result<StoredWebhook> {
        let missing =
            || Error::not_found(format!("there is no webhook {id:?}; `forkling webhook ls` lists them"));
        Ok(StoredWebhook::clone(&*self.all.get(&key_in(project, id)).ok_or_else(missing)?))
    }

    pub fn find(&self, project: &Project, id: &str) -> Result<WebhookInfo> {
        Ok(self.describe(&self.stored(project, id)?))
    }

    /// A name that does not resolve now may later. Each delivery checks its address again.
    fn check(
        &self,
        WebhookOptions { name, url, events, signature_secret, .. }: &WebhookOptions,
    ) -> Result<()> {
        let fits = [name, url, signature_secret]
            .into_iter()
            .flatten()
            .all(|text| (1..=MAX_TEXT).contains(&text.len()));
        ensure!(fits, invalid!("a webhook's name, address and secret each have 1 to {MAX_TEXT} bytes"));
        if let Some(unknown) = events.iter().flatten().find(|wanted| !all_types().contains(wanted)) {
            return Err(invalid!("{unknown:?} is not a type of event; use {}", all_types().join(", ")));
        }
        let Some(url) = url else { return Ok(()) };
        match self.runtime.network.check_post(&Url::parse(url).map_err(Error::invalid)?, &self.private) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(invalid!("{error}; the operator can list it under `webhooks` in the home's config.toml"))
            }
            _ => Ok(()),
        }
    }

    /// Makes one without an `id`, and else changes that one.
    pub fn put(&self, project: &Project, id: Option<&str>, options: WebhookOptions) -> Result<WebhookInfo> {
        self.check(&options)?;
        let editor = self.all.edit()?;
        let mut stored = id.map_or_else(|| self.blank(project), |id| self.stored(project, id))?;
        let WebhookOptions { name, url, events, enabled, signature_secret } = options;
        let random_secret = (id.is_none() && signature_secret.is_none()).then(|| stored.secret.clone());
        let info = &mut stored.info;
        info.url = url.unwrap_or(info.url.clone());
        ensure!(!info.url.is_empty(), invalid!("the webhook has no url"));
        info.name = name.unwrap_or(info.name.clone());
        info.events = events.filter(|events| !events.is_empty()).unwrap_or(info.events.clone());
        info.failure = None;
        info.events.sort();
        info.events.dedup();
        info.enabled = enabled.unwrap_or(info.enabled);
        stored.secret = signature_secret.unwrap_or(stored.secret);
        let event = stored.event(if id.is_some() { "webhook.updated" } else { "webhook.created" });
        // It may have been mended, so its next try need not wait.
        self.progress.lock().entry(stored.key()).or_default().failure = None;
        editor.put(&stored.key(), Some(stored.clone()), event)?;
        self.dispatcher.request();
        Ok(WebhookInfo { signature_secret: random_secret, ..stored.info })
    }

    /// One that begins with the next event.
    fn blank(&self, project: &Project) -> Result<StoredWebhook> {
        ensure!(
            self.all.of(project).len() < MAX_WEBHOOKS,
            invalid!("a project has at most {MAX_WEBHOOKS} webhooks")
        );
        let stream = main_stream(project);
        self.in_fleet.iter().try_for_each(|in_fleet| in_fleet.gather_events(&stream))?;
        let info = WebhookInfo {
            id: random_uuid(),
            team_id: team_id(project),
            name: String::new(),
            url: String::new(),
            events: all_types(),
            enabled: true,
            created_at: rfc3339(SystemTime::now()),
            failure: None,
            signature_secret: None,
        };
        let place = self.catalog.last_event(&stream)?;
        Ok(StoredWebhook { project: project.clone(), info, secret: hex::encode(random_bytes::<32>()), place })
    }

    pub fn remove(&self, project: &Project, id: &str) -> Result<()> {
        let editor = self.all.edit()?;
        let stored = self.stored(project, id)?;
        editor.put(&stored.key(), None, stored.event("webhook.removed"))?;
        self.progress.lock().remove(&stored.key());
        let Some(in_fleet) = &self.in_fleet else { return Ok(()) };
        Ok(in_fleet.cluster.session.bucket.delete(&format!("{PLACES}/{id}"))?)
    }

    /// Gives a thread to each that is due, so that a slow receiver holds up no other.
    fn dispatch(self: &Arc<Self>) {
        if self.in_fleet.is_some() {
            self.dispatcher.request_in(LOOK_EVERY);
        }
        for stored in self.all.all().into_iter().filter(|stored| self.is_own(stored)) {
            let key = stored.key();
            let mut all = self.progress.lock();
            let progress = all.entry(key.clone()).or_default();
            // It has been changed on another daemon, and so may have been mended.
            progress.failure.take_if(|_| self.in_fleet.is_some() && stored.info.failure.is_none());
            let wait = progress
                .failure
                .as_ref()
                .and_then(|failure| failure.retry_at.checked_duration_since(Instant::now()));
            if progress.is_busy {
                progress.has_more = true;
            } else if let Some(wait) = wait {
                self.dispatcher.request_in(wait);
            } else {
                let webhooks = self.clone();
                progress.is_busy =
                    thread::Builder::new().name("webhook".into()).spawn(move || webhooks.run(&key)).is_ok();
            }
        }
    }

    fn is_own(&self, stored: &StoredWebhook) -> bool {
        let falls_here = |it: &Arc<InFleet>| {
            let fleet = &it.documents.fleet;
            it.is_in_touch()
                && fleet.config.transport.has_joined()
                && fleet.peer_for(&stored.info.id).is_none()
        };
        self.in_fleet.as_ref().is_none_or(falls_here)
    }

    /// Changes a webhook without an event, unless it is gone.
    fn change(&self, key: &str, change: impl FnOnce(&mut StoredWebhook)) -> Result<()> {
        let editor = self.all.edit()?;
        let Some(mut stored) = self.all.get(key).map(Arc::unwrap_or_clone) else { return Ok(()) };
        change(&mut stored);
        editor.put(key, Some(stored), None)
    }

    /// The sequence of the last event that it is done with.
    fn place_of(&self, stored: &StoredWebhook) -> Result<u64> {
        let Some(in_fleet) = &self.in_fleet else { return Ok(stored.place) };
        let stream = main_stream(&stored.project);
        in_fleet.events.copy(&stream)?;
        let known =
            stored.place.max(self.progress.lock().get(&stored.key()).map_or(0, |progress| progress.place));
        if known >= self.catalog.last_event(&stream)? {
            return Ok(known);
        }
        let saved = in_fleet.cluster.session.bucket.get(&format!("{PLACES}/{}", stored.info.id), 1 << 10)?;
        let place = known.max(saved.and_then(|(json, _)| serde_json::from_slice(&json).ok()).unwrap_or(0));
        self.progress.lock().entry(stored.key()).or_default().place = place;
        Ok(place)
    }

    fn move_on(&self, stored: &StoredWebhook, place: u64) -> Result<()> {
        let Some(in_fleet) = &self.in_fleet else {
            return self.change(&stored.key(), |now| now.place = place);
        };
        self.progress.lock().entry(stored.key()).or_default().place = place;
        let key = format!("{PLACES}/{}", stored.info.id);
        Ok(in_fleet.cluster.session.bucket.put_transient(&key, place.to_string().into()).map(drop)?)
    }

    fn run(&self, key: &str) {
        let delivered = self.deliver_all(key);
        let failure = delivered.as_ref().err().map(Error::to_string);
        if self.in_fleet.is_some() && self.all.get(key).is_some_and(|stored| stored.info.failure != failure) {
            // It is only for those who ask other daemons, and the next try writes it again.
            let _ = self.change(key, |stored| stored.info.failure = failure);
        }
        let mut all = self.progress.lock();
        let Some(progress) = all.get_mut(key) else { return };
        progress.is_busy = false;
        if let Err(error) = delivered {
            let since = progress.failure.as_ref().map_or_else(Instant::now, |failure| failure.since);
            let retry_at = Instant::now() + since.elapsed().clamp(RETRY[0], RETRY[1]);
            progress.failure = Some(Failure { why: error.to_string(), since, retry_at });
        }
        if std::mem::take(&mut progress.has_more) || progress.failure.is_some() {
            self.dispatcher.request_in(RETRY[0] * progress.failure.is_some().into());
        }
    }

    fn deliver_all(&self, key: &str) -> Result<()> {
        let Some(mut place) = self.all.get(key).map(|stored| self.place_of(&stored)).transpose()? else {
            return Ok(());
        };
        while let Some(stored) = self.all.get(key).filter(|stored| self.is_own(stored)) {
            let options = EventOptions { after: Some(place), ..EventOptions::default() };
            let events = self.catalog.events(&stored.project, &options)?;
            let wanted =
                |event| Some((event, body(event, &stored.info.events).filter(|_| stored.info.enabled)?));
            place = match (events.iter().find_map(wanted), events.last()) {
                (Some((event, body)), _) => self.deliver(&stored, event, body).map(|()| event.sequence)?,
                (None, Some(last)) => last.sequence,
                (None, None) => break,
            };
            self.move_on(&stored, place)?;
        }
        self.progress.lock().entry(key.to_owned()).and_modify(|progress| progress.failure = None);
        Ok(())
    }

    fn deliver(&self, stored: &StoredWebhook, event: &EventInfo, body: Vec<u8>) -> Result<()> {
        let (attempt, signature) = (random_uuid(), signature(&stored.secret, &body));
        let headers = [
            ("content-type", "application/json"),
            ("user-agent", concat!("forkling/", env!("CARGO_PKG_VERSION"))),
            ("e2b-webhook-id", &stored.info.id),
            ("e2b-delivery-id", &attempt),
            ("e2b-signature-version", "v1"),
            ("e2b-signature", &signature),
        ];
        let url = Url::parse(&stored.info.url).map_err(Error::invalid)?;
        let posted = self.runtime.network.post(&url, &self.private, &headers, body);
        let mut all = self.progress.lock();
        let failure = &mut all.entry(stored.key()).or_default().failure;
        let error = match posted {
            Ok(200..300) => {
                *failure = None;
                return Ok(());
            }
            Ok(status) => failed!("it answered {status}"),
            Err(error) => Error::failed(error),
        };
        let age = humantime::parse_rfc3339(&event.time)
            .ok()
            .and_then(|time| time.elapsed().ok())
            .unwrap_or_default();
        ensure!(failure.as_ref().is_some_and(|failure| failure.since.elapsed().min(age) > PATIENCE), error);
        tracing::warn!("the webhook {} goes without the event {}: {error}", stored.info.id, event.id);
        Ok(())
    }
}
