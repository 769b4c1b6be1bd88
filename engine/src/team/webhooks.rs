//! Posts events to webhooks, in order and at least once. Each keeps its place in the log, so a restart loses none.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use forkling_net::Url;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::documents::{Documents, key_in};
use super::webhook_format::{all_types, body, signature, team_id};
use crate::runtime::Runtime;
use crate::storage::Catalog;
use crate::util::{BackgroundTask, random_bytes, random_uuid, rfc3339};
use crate::{Egress, Error, EventInfo, EventOptions, Project, Result, WebhookInfo, WebhookOptions};

const MAX_WEBHOOKS: usize = 16;
const MAX_TEXT: usize = 4096;
/// Lets a guest that has just started answer first.
const DELAY: Duration = Duration::from_millis(20);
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

#[derive(Default)]
struct Progress {
    is_busy: bool,
    /// Whether events have come while it was busy.
    has_more: bool,
    failure: Option<Failure>,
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
    /// The addresses that are not public, and that they may reach all the same.
    private: Egress,
    /// By key.
    progress: Mutex<HashMap<String, Progress>>,
    dispatcher: BackgroundTask,
}

impl Webhooks {
    pub(super) fn load(catalog: &Arc<Catalog>, runtime: &Arc<Runtime>, private: Egress) -> Result<Self> {
        Ok(Self {
            all: Documents::load(catalog, "webhook")?,
            catalog: catalog.clone(),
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
        let editor = self.all.edit();
        let mut stored = id.map_or_else(|| self.blank(project), |id| self.stored(project, id))?;
        let WebhookOptions { name, url, events, enabled, signature_secret } = options;
        let random_secret = (id.is_none() && signature_secret.is_none()).then(|| stored.secret.clone());
        let info = &mut stored.info;
        info.url = url.unwrap_or(info.url.clone());
        ensure!(!info.url.is_empty(), invalid!("the webhook has no url"));
        info.name = name.unwrap_or(info.name.clone());
        info.events = events.filter(|events| !events.is_empty()).unwrap_or(info.events.clone());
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
        let latest = self.catalog.events(project, &EventOptions { limit: 1, ..EventOptions::default() })?;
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
        let place = latest.last().map_or(0, |event| event.sequence);
        Ok(StoredWebhook { project: project.clone(), info, secret: hex::encode(random_bytes::<32>()), place })
    }

    pub fn remove(&self, project: &Project, id: &str) -> Result<()> {
        let editor = self.all.edit();
        let stored = self.stored(project, id)?;
        editor.put(&stored.key(), None, stored.event("webhook.removed"))?;
        self.progress.lock().remove(&stored.key());
        Ok(())
    }

    /// Gives a thread to each that is due, so that a slow receiver holds up no other.
    fn dispatch(self: &Arc<Self>) {
        for stored in self.all.all() {
            let key = stored.key();
            let mut all = self.progress.lock();
            let progress = all.entry(key.clone()).or_default();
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

    fn run(&self, key: &str) {
        let delivered = self.deliver_all(key);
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
        while let Some(stored) = self.all.get(key) {
            let options = EventOptions { after: Some(stored.place), ..EventOptions::default() };
            let events = self.catalog.events(&stored.project, &options)?;
            let wanted =
                |event| Some((event, body(event, &stored.info.events).filter(|_| stored.info.enabled)?));
            let place = match (events.iter().find_map(wanted), events.last()) {
                (Some((event, body)), _) => self.deliver(&stored, event, body).map(|()| event.sequence)?,
                (None, Some(last)) => last.sequence,
                (None, None) => break,
            };
            let editor = self.all.edit();
            let Some(now) = self.all.get(key) else { break };
            editor.put(key, Some(StoredWebhook { place, ..StoredWebhook::clone(&now) }), None)?;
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
