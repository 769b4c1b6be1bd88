//! What the daemon has acknowledged, and so what a home must hold after any failure.

use std::collections::HashMap;
use std::error::Error;

use forkling_engine::{CheckpointOptions, CreateOptions, PROBE_TEMPLATE, SandboxInfo, State};
use forkling_guest_kernel::probe::{Model, Probe};
use forkling_server::Client;

use crate::common::Forkling;
use crate::twin::{MIB, Twin};

const SPAN: u64 = 600;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Write { seed: u64 },
    Pause,
    Checkpoint { wait: bool },
    Fork,
    Remove,
    RemoveCheckpoint,
    Collect,
}

struct Entry {
    twin: Twin,
    /// The last acknowledged durable checkpoint, then any that may have become durable since.
    may_rest_on: Vec<String>,
    is_paused: bool,
}

#[derive(Default)]
pub struct Ledger {
    sandboxes: Vec<Entry>,
    /// Those acknowledged as durable.
    checkpoints: Vec<String>,
    contents: HashMap<String, Model>,
    /// The step that got no answer or an error, and its sandbox.
    in_doubt: Option<(Step, String)>,
}

impl Ledger {
    pub fn len(&self) -> usize {
        self.sandboxes.len()
    }

    fn enter(&mut self, info: &SandboxInfo, model: Model) {
        let twin = Twin { id: info.id.to_string(), model, pages: SPAN };
        self.sandboxes.push(Entry { twin, may_rest_on: vec![info.checkpoint.id.clone()], is_paused: false });
    }

    pub fn create(&mut self, client: &Client) -> Result<(), Box<dyn Error>> {
        let (mut options, mut model) = (CreateOptions::default(), Model::new());
        (options.template, options.shape.memory_bytes) = (PROBE_TEMPLATE.into(), 128 * MIB);
        model.ping();
        let info = client.create(&options)?;
        self.contents.insert(info.checkpoint.id.clone(), model.clone());
        self.enter(&info, model);
        Ok(())
    }

    /// After an error, [`Self::audit`] must come next.
    pub fn take(&mut self, client: &Client, index: usize, step: Step) -> Result<(), Box<dyn Error>> {
        let Entry { twin, may_rest_on, is_paused } = &mut self.sandboxes[index];
        self.in_doubt = Some((step, twin.id.clone()));
        match step {
            Step::Write { seed } => {
                let mut probe = Probe::new(client.console(&twin.id)?);
                *is_paused = false;
                let (first, count) = (seed % 300, 1 + seed / 300 % 300);
                probe.write(first, count, seed)?;
                twin.model.write(first, count, seed);
            }
            Step::Pause => {
                let id = client.pause(&twin.id)?.checkpoint.id;
                self.contents.insert(id.clone(), twin.model.clone());
                // A checkpoint of a paused sandbox, still to be saved, has the same contents and may take over.
                may_rest_on.retain(|_| *is_paused);
                may_rest_on.push(id);
                *is_paused = true;
            }
            Step::Checkpoint { wait } => {
                let mut options = CheckpointOptions::default();
                options.wait = wait;
                let id = client.checkpoint(&twin.id, &options)?.id;
                self.contents.insert(id.clone(), twin.model.clone());
                if wait {
                    may_rest_on.clear();
                    self.checkpoints.push(id.clone());
                }
                may_rest_on.push(id);
            }
            Step::Fork => {
                let (child, model) = (client.fork(&twin.id, 1)?.remove(0), twin.model.clone());
                // Only a paused sandbox's checkpoint changes its id unseen, when it is merged.
                self.contents.entry(child.checkpoint.id.clone()).or_insert_with(|| model.clone());
                self.enter(&child, model);
            }
            Step::Remove => {
                client.remove(&twin.id)?;
                self.sandboxes.remove(index);
            }
            Step::RemoveCheckpoint => self.checkpoints.pop().map_or(Ok(()), |id| client.remove(&id))?,
            Step::Collect => {
                client.collect()?;
                for entry in self.sandboxes.iter_mut().filter(|entry| entry.is_paused) {
                    entry.may_rest_on.push(client.inspect(&entry.twin.id)?.checkpoint.id);
                    self.contents.insert(entry.may_rest_on.last().unwrap().clone(), entry.twin.model.clone());
                }
            }
        }
        self.in_doubt = None;
        Ok(())
    }

    /// Checks every sandbox and checkpoint, and returns how many sandboxes were interrupted.
    pub fn audit(&mut self, client: &Client) -> usize {
        let in_doubt = self.in_doubt.take();
        let (mut listed, mut interrupted) = (client.list().unwrap(), 0);
        self.sandboxes.retain_mut(|Entry { twin, may_rest_on, is_paused }| {
            let step = in_doubt
                .as_ref()
                .filter(|(step, id)| *id == twin.id || matches!(step, Step::Collect))
                .map(|doubt| doubt.0);
            let Some(place) = listed.iter().position(|info| info.id.as_str() == twin.id) else {
                assert!(matches!(step, Some(Step::Remove)), "sandbox {} is gone", twin.id);
                return false;
            };
            let info = client.inspect(listed.swap_remove(place).id.as_str()).unwrap();
            let (rests_on, context) =
                (&info.checkpoint.id, format!("{info:?} after {step:?}, acknowledged {may_rest_on:?}"));
            if !may_rest_on.contains(rests_on) {
                assert!(
                    matches!(step, Some(Step::Pause | Step::Checkpoint { .. } | Step::Collect)),
                    "{context}"
                );
                self.contents.insert(rests_on.clone(), twin.model.clone());
            }
            match info.state {
                // Either way it has all that it ever did.
                State::Running | State::Paused => assert!(
                    info.state == State::Running || *is_paused || matches!(step, Some(Step::Pause)),
                    "{context}"
                ),
                State::Interrupted => {
                    assert!(!*is_paused || matches!(step, Some(Step::Write { .. })), "{context}");
                    assert!(client.console(&twin.id).is_err(), "only a resume takes it back");
                    twin.model = self.contents[rests_on].clone();
                    interrupted += 1;
                }
                _ => panic!("{context}"),
            }
            let resumed = client.resume(&twin.id).unwrap();
            if info.state == State::Running {
                may_rest_on.push(resumed.checkpoint.id);
            } else {
                twin.model = self.contents[&resumed.checkpoint.id].clone();
                *may_rest_on = vec![resumed.checkpoint.id];
            }
            *is_paused = false;
            twin.ping(client);
            twin.check(client, 0, SPAN);
            true
        });
        // The child of a fork that got no answer.
        for info in listed {
            assert_eq!(info.state, State::Interrupted, "{info:?}");
            client.remove(info.id.as_str()).unwrap();
        }
        // Those that were not acknowledged as durable may be missing, but never wrong.
        let kept: Vec<_> = client.checkpoints().unwrap().into_iter().map(|info| info.id).collect();
        assert!(self.checkpoints.drain(..).all(|id| kept.contains(&id)), "a durable checkpoint is gone");
        for id in kept {
            if let Some(model) = self.contents.get(&id) {
                let mut child =
                    Twin { id: id.clone(), model: model.clone(), pages: SPAN }.fork(client, 1).remove(0);
                child.check(client, 0, SPAN);
                client.remove(&child.id).unwrap();
            }
            client.remove(&id).unwrap();
        }
        assert_eq!(client.verify().unwrap().damaged.len(), 0);
        interrupted
    }

    /// Removes every sandbox, after which the store must hold the template's files and no others.
    pub fn close(&mut self, forkling: &Forkling) {
        let client = forkling.client();
        self.sandboxes.drain(..).for_each(|entry| client.remove(&entry.twin.id).unwrap());
        crate::common::eventually("nothing was left over", || {
            client.collect().unwrap();
            let usage = client.usage().unwrap();
            usage.holders.len() == 1
                && !forkling.stored().iter().any(|file| file.ends_with(".tmp"))
                && usage.holders[0].total_bytes == usage.stored_bytes
        });
        assert_eq!(std::fs::read_dir(forkling.home.path().join("scratch")).unwrap().count(), 0);
    }
}
