//! What a team needs besides in a fleet, and the threads that keep it in step with the bucket.

use std::sync::Arc;
use std::time::Duration;

use super::documents::Keeper;
use super::epochs::Epochs;
use super::event_log::EventLog;
use super::quotas::Guests;
use super::shared::SharedDocuments;
use super::shared_usage::SharedUsage;
use crate::cluster::{Body, Cluster, Entry, Question};
use crate::storage::{Catalog, Stream};
use crate::util::{BackgroundTask, calling};
use crate::{Error, Home, Project, Result};

pub(crate) struct InFleet {
    pub cluster: Arc<Cluster>,
    pub documents: Arc<SharedDocuments>,
    pub events: EventLog,
    pub(super) usage: SharedUsage,
    epochs: Arc<Epochs>,
    reader: BackgroundTask,
    shipper: BackgroundTask,
}

impl InFleet {
    /// Gives nothing outside a fleet.
    pub(super) fn open(
        cluster: Option<&Arc<Cluster>>,
        catalog: &Arc<Catalog>,
        home: &Home,
    ) -> Result<Option<Arc<Self>>> {
        let Some((cluster, fleet)) = cluster.and_then(|it| Some((it, it.session.fleet.clone()?))) else {
            return Ok(None);
        };
        let session = &cluster.session;
        let documents = SharedDocuments::open(session.bucket.clone(), fleet)?;
        // In other clashes the fleet's document stands, since nothing of a user's is lost with the home's.
        for kind in ["secret", "volume"] {
            for (key, json) in catalog.documents(kind)? {
                let advice = "remove one of them, or use a new home";
                let is_free = documents.get(kind, &key).is_none_or(|theirs| theirs == json);
                ensure!(is_free, conflict!("this home and the fleet each have a {kind} {key}; {advice}"));
            }
        }
        // Only now, so that a refusal leaves the home as it was.
        catalog.join_fleet()?;
        let epochs = Arc::new(Epochs::load(
            &Keeper { catalog: catalog.clone(), shared: Some(documents.clone()) },
            home.clone(),
        )?);
        Ok(Some(Arc::new(Self {
            cluster: cluster.clone(),
            documents,
            events: EventLog::new(session.clone(), catalog.clone(), epochs.clone()),
            usage: SharedUsage::new(session.clone(), catalog.clone(), epochs.clone())?,
            epochs,
            reader: BackgroundTask::default(),
            shipper: BackgroundTask::default(),
        })))
    }

    pub(super) fn start(self: &Arc<Self>, catalog: &Catalog) -> Result<()> {
        let weak = Arc::downgrade(self);
        catalog.event_signal.listen(move || {
            weak.upgrade().iter().for_each(|own| own.shipper.request_in(own.cluster.session.batch_delay()));
        });
        let pace = self.cluster.session.lease.length / 10;
        self.reader.start("documents", pace, calling(self, Self::read)).map_err(Error::failed)?;
        self.shipper.start("events", pace, calling(self, Self::ship)).map_err(Error::failed)?;
        self.reader.request();
        self.shipper.request_in(Duration::ZERO);
        Ok(())
    }

    pub(super) fn stop(&self) {
        self.reader.stop();
        self.shipper.stop();
    }

    pub fn is_in_touch(&self) -> bool {
        self.cluster.session.lease.is_in_touch()
    }

    fn read(&self) {
        if self.is_in_touch() {
            self.documents
                .sync()
                .unwrap_or_else(|error| tracing::warn!("cannot read the fleet's keys: {error}"));
        }
        self.reader.request();
    }

    fn ship(&self) {
        let warn = |error: &Error| tracing::warn!("events will be written to the bucket later: {error}");
        if !self.is_in_touch() || self.events.ship(None).inspect_err(warn).is_err() {
            self.shipper.request();
        }
    }

    /// Returns once the catalog's copy has all that any daemon has logged so far.
    pub fn gather_events(&self, stream: &Stream) -> Result<()> {
        self.documents.fleet.ask_all::<()>(&Question::ShipEvents { project: stream.project.clone() });
        self.events.ship(Some(&stream.project)).and_then(|()| self.events.copy(stream))
    }

    /// The project's guests on other daemons. Those of a daemon that does not answer are known by their records.
    pub(super) fn guests_elsewhere(&self, project: &Project) -> Guests {
        let answers = self.documents.fleet.ask_all::<Guests>(&Question::Guests { project: project.clone() });
        let unanswered =
            |(_, entry): (_, Arc<Entry>)| match (&entry.body, self.cluster.records.other_owner(&entry)?) {
                (Body::Sandbox(record), owner)
                    if record.project == *project && answers.iter().all(|it| it.0 != owner) =>
                {
                    Some((record.id.clone(), record.shape))
                }
                _ => None,
            };
        let running = self.cluster.records.active().into_iter().filter_map(unanswered).collect();
        let mut all = Guests { running, starting: Vec::new() };
        for (_, guests) in answers {
            all.running.extend(guests.running);
            all.starting.extend(guests.starting);
        }
        all
    }

    /// Puts into the bucket all that only this home has.
    pub fn flush(&self) -> Result<()> {
        self.usage.save().and_then(|()| self.events.ship(None))
    }

    pub(super) fn remove_project(&self, project: &Project) -> Result<()> {
        // Or what they have booked in RAM would count for the next epoch.
        self.documents.fleet.ask_every::<()>(&Question::SaveUsage)?;
        self.epochs.end(project)?;
        self.events.remove_project(project).and_then(|()| self.usage.remove_project(project))
    }
}
