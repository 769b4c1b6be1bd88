//! Starts a virtual machine from a checkpoint.

use std::sync::{Arc, OnceLock};

use forkling_net::Network;
use forkling_snapshot::{Checkpoint, Store};
use forkling_vmm::{MachineState, Worker};

use super::{Consoles, Jobs, MemoryBudget, Saved, SealTarget, Surroundings, Task, Vm, Workers};
use crate::{Cache, Error, KvmAbility, Recipe, Result, SandboxId, Shape, Traffic};

/// How many cold pages are left for a pause to compare, which waits far longer for the disk.
const SPARED_AT_A_START: usize = 1024;

/// All that it takes to run a guest on this host.
pub(crate) struct Runtime {
    pub workers: Arc<Workers>,
    pub memory: Arc<MemoryBudget>,
    pub consoles: Consoles,
    pub network: Network,
    /// Has the kernel for a checkpoint that has only files.
    pub cache: Cache,
    pub ability: KvmAbility,
    /// Builds and boots, which a shutdown cancels.
    pub jobs: Jobs,
}

/// Who a guest is to be.
pub(crate) struct VmOptions<'a> {
    /// Without one, it stays who it was in the checkpoint, so no hook changes its files.
    pub id: Option<&'a SandboxId>,
    pub shape: Shape,
    pub surroundings: Surroundings,
    /// Try it even on a processor that does not suit it, where it may crash.
    pub at_any_risk: bool,
}

impl VmOptions<'_> {
    /// For a copy that is only to be read. It has no network and no mounts, and no listing shows it.
    pub fn hidden(shape: Shape) -> Self {
        let surroundings = Surroundings::limited_by(&Traffic::closed()).expect("its one rule parses");
        Self { id: None, shape, surroundings, at_any_risk: false }
    }
}

impl Runtime {
    /// Runs `checkpoint`, and returns once the guest may be given commands.
    ///
    /// `meanwhile` is called while the guest starts, unless that fails first. It is called again if a cached worker
    /// fails, and another takes its place.
    pub fn start(
        &self,
        checkpoint: &Checkpoint,
        VmOptions { id, shape, surroundings, at_any_risk }: VmOptions<'_>,
        mut meanwhile: impl FnMut(&Arc<Vm>) -> Result<()>,
    ) -> Result<Arc<Vm>> {
        let _starting = self.workers.starting();
        let (Saved { owner, has_agent }, machine) = self.decode(&checkpoint.state, at_any_risk)?;
        let spec = match &machine {
            Some(machine) => machine.spec.clone(),
            None => self.workers.pool.spec(shape)?,
        };
        let mut run = |vm: &Arc<Vm>| {
            if let Some(machine) = &machine {
                let new_name = id.filter(|id| owner.as_ref() != Some(id)).map(SandboxId::as_str);
                return vm.restore(machine.clone(), checkpoint, new_name, || meanwhile(vm));
            }
            meanwhile(vm)?;
            let kernel = has_agent.then(|| Recipe::default_kernel(&self.cache)).transpose()?;
            vm.boot(kernel.as_deref(), checkpoint.disk.clone(), id.map_or("copy", SandboxId::as_str))
        };
        let started = |vm: Arc<Vm>| {
            self.workers.pool.expect(&spec);
            self.workers.follow_up(&vm.worker, Task::MarkColdPages { spared: SPARED_AT_A_START });
            Ok(vm)
        };
        if let Some(worker) = self.workers.claim(id, &spec, checkpoint) {
            let vm = self.attach(worker, has_agent, surroundings.clone())?;
            match run(&vm) {
                Ok(()) => return started(vm),
                Err(error) if vm.worker.has_exited() => tracing::debug!("a cached worker failed: {error}"),
                Err(error) => return Err(vm.abandon(error)),
            }
        }
        let vm = self.attach(self.workers.pool.take(&spec)?, has_agent, surroundings)?;
        run(&vm).map_err(|error| vm.abandon(error))?;
        started(vm)
    }

    /// Connects the console and the network of a worker that has yet to boot or restore.
    pub fn attach(&self, worker: Worker, has_agent: bool, surroundings: Surroundings) -> Result<Arc<Vm>> {
        let Surroundings { policy, authority, mounts, log } = surroundings;
        ensure!(has_agent || mounts.is_empty(), invalid!("a probe guest has no files, and so no mounts"));
        let console = self.consoles.watch(&worker)?;
        for (point, error) in
            mounts.iter().filter_map(|mount| Some((&mount.point, mount.folder.as_ref().err()?)))
        {
            console.note(&format!("the mount on {} fails: {error}", point.path));
        }
        let own = console.clone();
        let note = move |verdict, line: &str| {
            own.note(line);
            log.iter().for_each(|log| log(verdict, line));
        };
        let link = self.network.attach(worker.network().clone(), policy, note);
        let link = link.map_err(|error| failed!("cannot connect a guest to the network: {error}"))?;
        Ok(Arc::new(Vm {
            worker: worker.into(),
            console,
            link,
            has_agent,
            mounts,
            authority: authority.into(),
            agent_version: OnceLock::new(),
        }))
    }

    /// Ends a guest, and returns its last state as nobody's: a template.
    pub fn seal_template(&self, store: &Store, vm: &Vm) -> Result<Arc<Checkpoint>> {
        let mut stopped = vm.worker.stop()?;
        let checkpoint =
            vm.seal(store, &mut stopped, &SealTarget::anywhere(&vm.worker, &self.memory), None)?;
        vm.worker.kill();
        vm.worker.wait();
        Ok(checkpoint)
    }

    /// Succeeds if this host's KVM can run Linux.
    pub fn check_linux(&self) -> Result<()> {
        let KvmAbility::UserModeOnly(reason) = &self.ability else { return Ok(()) };
        Err(failed!(
            "Linux cannot run here: {reason}; run `forkling stop` and unset FORKLING_HOST to use the emulated host"
        ))
    }

    /// Succeeds if this host could start the checkpoint.
    pub fn check_startable(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.decode(&checkpoint.state, false).map(drop)
    }

    /// Succeeds if a state from outside is the machine that its sizes and its shape claim. It need not suit this host,
    /// since its files can be booted.
    pub fn check_foreign(state: &[u8], [memory, disk]: [u64; 2], shape: Shape) -> Result<()> {
        let (_, machine) = Saved::decode(state).map_err(Error::invalid)?;
        let is_alike = machine.map_or(memory == 0, |MachineState { spec, .. }| {
            u32::from(spec.vcpus()) == shape.cpus && spec.memory() == memory && memory == shape.memory_bytes
        });
        let fits = is_alike && disk == shape.disk_bytes;
        ensure!(fits, invalid!("its machine does not have {shape}, as its description says"));
        Ok(())
    }

    /// Decodes a checkpoint's state, and fits the machine, if it has one, to this host.
    fn decode(&self, state: &[u8], at_any_risk: bool) -> Result<(Saved, Option<MachineState>)> {
        let (saved, mut machine) = Saved::decode(state)?;
        if let Some(machine) = &mut machine {
            let launcher = &self.workers.pool.launcher;
            machine.spec = match launcher.adopt(&machine.spec) {
                Err(_) if at_any_risk => launcher.approximate(&machine.spec),
                adopted => adopted?,
            };
        }
        Ok((saved, machine))
    }
}
