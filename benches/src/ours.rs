//! Forkling, through the same engine and workers that the daemon uses, with its default settings.

use anyhow::Result;
use forkling_engine::{Cache, CheckpointOptions, Config, CreateOptions, Engine, Home};
use forkling_guest_kernel::probe::Model;
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use tempfile::TempDir;

use crate::Bench;
use crate::files::{bytes_in, drop_page_cache};
use crate::subject::{Blueprint, Stream, Subject, Vm};

pub struct Ours {
    /// `None` only while one engine is being replaced by the next.
    engine: RwLock<Option<Engine>>,
    config: Config,
    options: CreateOptions,
    home: TempDir,
}

impl Ours {
    pub fn with(bench: &Bench, blueprint: &Blueprint, change: impl FnOnce(&mut Config)) -> Result<Self> {
        let home = tempfile::tempdir_in(&bench.scratch)?;
        let mut config = Config::new(Home::new(home.path())?, Cache::new(&bench.cache)?);
        change(&mut config);
        let engine = Engine::open(config.clone())?;
        if config.lazy && !engine.is_lazy() {
            tracing::warn!("without userfaultfd Forkling restores eagerly; `forkling doctor` has the fix");
        }
        Ok(Self { engine: Some(engine).into(), config, options: blueprint.options.clone(), home })
    }

    pub fn engine(&self) -> MappedRwLockReadGuard<'_, Engine> {
        RwLockReadGuard::map(self.engine.read(), |engine| engine.as_ref().expect("the last engine opened"))
    }
}

impl Subject for Ours {
    fn create(&self) -> Result<Vm> {
        let mut model = Model::new();
        // A probe template is pinged when it has booted.
        model.ping();
        Ok(Vm { id: self.engine().create(self.options.clone())?.id.to_string(), model, filled_pages: 0 })
    }

    fn remove(&self, vm: &Vm) -> Result<()> {
        Ok(self.engine().remove(&vm.id)?)
    }

    fn serial(&self, vm: &Vm) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.engine().console(&vm.id)?))
    }

    fn save(&self, vm: &Vm, _: bool) -> Result<()> {
        Ok(self.engine().pause(&vm.id).map(drop)?)
    }

    fn park(&self, vm: &mut Vm) -> Result<()> {
        self.save(vm, true)
    }

    fn resume(&self, vm: &Vm) -> Result<()> {
        Ok(self.engine().resume(&vm.id).map(drop)?)
    }

    fn fork(&self, vm: &Vm, count: usize, _: usize) -> Result<Vec<Vm>> {
        let children = self.engine().fork(&vm.id, count)?;
        Ok(children.into_iter().map(|child| Vm { id: child.id.to_string(), ..vm.clone() }).collect())
    }

    fn checkpoint(&self, vm: &Vm) -> Result<String> {
        Ok(self.engine().checkpoint(&vm.id, CheckpointOptions::default())?.id)
    }

    fn rollback(&self, vm: &Vm, checkpoint: &str) -> Result<()> {
        Ok(self.engine().rollback(&vm.id, checkpoint).map(drop)?)
    }

    fn rest(&self) -> Result<()> {
        Ok(self.engine().catch_up()?)
    }

    fn forget(&self) -> Result<()> {
        self.rest()?;
        let mut engine = self.engine.write();
        *engine = None;
        drop_page_cache(self.home.path())?;
        Ok(engine.insert(Engine::open(self.config.clone())?).catch_up()?)
    }

    fn stored_bytes(&self) -> Result<u64> {
        self.rest()?;
        bytes_in(self.home.path())
    }
}
