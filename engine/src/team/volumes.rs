//! The volumes of all projects, and the host's folders that they may mount.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use forkling_volume::Folder;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::documents::{Documents, Keeper, key_in};
use crate::util::{random_uuid, rfc3339};
use crate::{
    Error, EventInfo, Home, HostFolder, Mount, Project, Result, VolumeInfo, VolumeOptions, check_name,
    format_size,
};

const MAX_VOLUMES: usize = 10_000;
const SIZES: [u64; 2] = [1 << 20, 1 << 50];
/// A folder with this extension is being deleted. Any other stays, even if the catalog does not know it.
const REMOVED: &str = "removed";

#[derive(Serialize, Deserialize)]
struct StoredVolume {
    project: Project,
    info: VolumeInfo,
}

type HolderExists = Box<dyn Fn(&str) -> bool + Send + Sync>;

pub(crate) struct Volumes {
    all: Documents<StoredVolume>,
    /// A fleet that has no shared folder has none.
    path: Option<PathBuf>,
    host_folders: Vec<HostFolder>,
    /// By id. All users of a volume share one, which counts its bytes.
    open: Arc<Mutex<HashMap<String, Arc<Folder>>>>,
    /// In a fleet, no daemon knows all holders.
    holder_exists: Option<HolderExists>,
}

/// Refuses folders that are missing, or through which a guest could read the home's keys and other projects' data.
pub fn check_host_folders(home: &Home, folders: &[HostFolder]) -> Result<()> {
    let home = home.path().canonicalize().unwrap_or_else(|_| home.path().to_owned());
    for HostFolder { path, .. } in folders {
        let refuse =
            |why: &dyn std::fmt::Display| invalid!("cannot offer the folder {path:?} for mounts: {why}");
        ensure!(path.is_absolute(), refuse(&"write its absolute path"));
        let real = path.canonicalize().map_err(|error| refuse(&error))?;
        ensure!(real.is_dir(), refuse(&"it is not a folder"));
        ensure!(!home.starts_with(&real) && !real.starts_with(&home), refuse(&"it overlaps Forkling's home"));
    }
    Ok(())
}

/// Refuses to take a home into a fleet while its volumes' files are where no other daemon finds them.
pub(super) fn check_shared_folder(home: &Home, shared: Option<&Path>) -> Result<()> {
    let own = home.volumes();
    let is_same = shared.is_some_and(|shared| shared.canonicalize().ok() == own.canonicalize().ok());
    let has_own = fs::read_dir(&own).is_ok_and(|mut entries| entries.next().is_some());
    let advice = "move all that is in it to the folder that --volumes names, with `mv`";
    ensure!(
        is_same || !has_own,
        conflict!("{} has volumes, which other daemons would not find; {advice}", own.display())
    );
    Ok(())
}

fn check_size(bytes: u64) -> Result<()> {
    let [least, most, size] = [SIZES[0], SIZES[1], bytes].map(format_size);
    ensure!(
        (SIZES[0]..=SIZES[1]).contains(&bytes),
        invalid!("a volume's size is {least} to {most}, not {size}")
    );
    Ok(())
}

impl Volumes {
    pub(super) fn load(keeper: &Keeper, home: &Home, host_folders: Vec<HostFolder>) -> Result<Self> {
        check_host_folders(home, &host_folders)?;
        let path =
            keeper.shared.as_ref().map_or(Some(home.volumes()), |shared| shared.fleet.config.volumes.clone());
        for entry in path.iter().flat_map(fs::read_dir).flatten().flatten() {
            if entry.path().extension().is_some_and(|extension| extension == REMOVED) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let open = Arc::<Mutex<HashMap<String, Arc<Folder>>>>::default();
        let folders = open.clone();
        let follow_limit = move |_: &str, old: Option<&StoredVolume>, new: Option<&StoredVolume>| {
            let mut folders = folders.lock();
            let removed = old.filter(|old| new.is_none_or(|new| new.info.id != old.info.id));
            removed
                .and_then(|old| folders.remove(&old.info.id))
                .iter()
                .for_each(|folder| folder.set_limit(0));
            if let Some((folder, new)) = new.and_then(|new| Some((folders.get(&new.info.id)?, new))) {
                folder.set_limit(new.info.size_bytes);
            }
        };
        let all = Documents::load_and_watch(keeper, "volume", follow_limit)?;
        let catalog = keeper.catalog.clone();
        let holder_exists: HolderExists = Box::new(move |id: &str| catalog.lineage().has(id));
        Ok(Self {
            all,
            path,
            host_folders,
            open,
            holder_exists: keeper.shared.is_none().then_some(holder_exists),
        })
    }

    fn path_of(&self, id: &str) -> Result<PathBuf> {
        let missing =
            || invalid!("a fleet keeps volumes in a folder that all its daemons share; give them --volumes");
        Ok(self.path.as_ref().ok_or_else(missing)?.join(id))
    }

    /// By name, and without `used_bytes`.
    pub fn list(&self, project: &Project) -> Vec<VolumeInfo> {
        self.all.of(project).iter().map(|stored| stored.info.clone()).collect()
    }

    /// By its name or its id.
    pub fn find(&self, project: &Project, reference: &str) -> Result<VolumeInfo> {
        let by_name = self.all.get(&key_in(project, reference));
        let found =
            by_name.or_else(|| self.all.of(project).into_iter().find(|stored| stored.info.id == reference));
        let missing =
            || Error::not_found(format!("there is no volume {reference:?}; `forkling volume ls` lists them"));
        Ok(found.ok_or_else(missing)?.info.clone())
    }

    pub fn project_of(&self, id: &str) -> Option<Project> {
        self.all.all().into_iter().find(|stored| stored.info.id == id).map(|stored| stored.project.clone())
    }

    pub fn folder(&self, info: &VolumeInfo) -> Result<Arc<Folder>> {
        let mut open = self.open.lock();
        if let Some(folder) = open.get(&info.id) {
            return Ok(folder.clone());
        }
        let path = self.path_of(&info.id)?;
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(Error::on_file("create", &path))?;
        let folder = Folder::volume(&path, info.size_bytes).map_err(Error::on_file("open", &path))?;
        match self.holder_exists.as_ref().zip(folder.unlinked()) {
            // What a crash has left behind.
            Some((exists, unlinked)) => {
                unlinked.forget_all_but(exists).map_err(Error::on_file("tidy", &path))?
            }
            None => folder.expect_other_writers(),
        }
        Ok(open.entry(info.id.clone()).or_insert(folder.into()).clone())
    }

    /// The first time after a start, this reads all its folders.
    pub fn measured(&self, info: VolumeInfo) -> Result<VolumeInfo> {
        let used_bytes =
            self.folder(&info)?.used().map_err(Error::on_file("measure", &self.path_of(&info.id)?))?;
        Ok(VolumeInfo { used_bytes, ..info })
    }

    /// `admit` is asked whether the project may have so many bytes more.
    pub fn create(
        &self,
        project: &Project,
        options: VolumeOptions,
        admit: impl FnOnce(u64) -> Result<()>,
    ) -> Result<VolumeInfo> {
        let VolumeOptions { name, size_bytes } = options;
        check_name(&name)?;
        check_size(size_bytes)?;
        self.path_of("")?;
        let editor = self.all.edit()?;
        ensure!(self.find(project, &name).is_err(), conflict!("the volume {name} exists"));
        ensure!(
            self.all.of(project).len() < MAX_VOLUMES,
            invalid!("a project has at most {MAX_VOLUMES} volumes")
        );
        admit(size_bytes)?;
        let info = VolumeInfo {
            id: random_uuid(),
            name,
            size_bytes,
            used_bytes: 0,
            created_at: rfc3339(SystemTime::now()),
        };
        let event = EventInfo::new(project, "volume.created", &info.id, Some(&info.name));
        let stored = StoredVolume { project: project.clone(), info: info.clone() };
        editor.put(&key_in(project, &info.name), Some(stored), Some(event)).map(|()| info)
    }

    pub fn resize(
        &self,
        project: &Project,
        reference: &str,
        size_bytes: u64,
        admit: impl FnOnce(u64) -> Result<()>,
    ) -> Result<VolumeInfo> {
        check_size(size_bytes)?;
        let editor = self.all.edit()?;
        let old = self.find(project, reference)?;
        let used_bytes = self.measured(old.clone())?.used_bytes;
        ensure!(
            size_bytes >= used_bytes,
            conflict!("the volume {} holds {}", old.name, format_size(used_bytes))
        );
        if size_bytes > old.size_bytes {
            admit(size_bytes - old.size_bytes)?;
        }
        let info = VolumeInfo { size_bytes, ..old };
        let event = EventInfo::new(project, "volume.updated", &info.id, Some(&info.name));
        let stored = StoredVolume { project: project.clone(), info: info.clone() };
        editor.put(&key_in(project, &info.name), Some(stored), Some(event))?;
        self.folder(&info)?.set_limit(size_bytes);
        Ok(VolumeInfo { used_bytes, ..info })
    }

    pub fn remove(&self, project: &Project, reference: &str) -> Result<()> {
        let editor = self.all.edit()?;
        let info = self.find(project, reference)?;
        let event = EventInfo::new(project, "volume.removed", &info.id, Some(&info.name));
        editor.put(&key_in(project, &info.name), None, Some(event))?;
        drop(editor);
        // Guests that still have it mounted can add nothing.
        self.open.lock().remove(&info.id).iter().for_each(|folder| folder.set_limit(0));
        let path = self.path_of(&info.id)?;
        let doomed = path.with_added_extension(REMOVED);
        if path.exists() {
            fs::rename(&path, &doomed)
                .and_then(|()| fs::remove_dir_all(&doomed))
                .map_err(Error::on_file("delete", &path))?;
        }
        Ok(())
    }

    /// What a mount leads to now, and a word that differs if that does.
    pub fn resolve(&self, project: &Project, mount: &Mount) -> Result<(String, Arc<Folder>)> {
        let Mount { source, .. } = mount;
        if !mount.is_of_host() {
            let info = self.find(project, source)?;
            return Ok((info.id.clone(), self.folder(&info)?));
        }
        let offered = self.host_folders.iter().filter(|folder| folder.projects.contains(project));
        let mut around = offered
            .filter_map(|folder| Some((folder, Path::new(source).strip_prefix(&folder.path).ok()?)))
            .peekable();
        let advice = "the operator can list it under [[folders]] in the home's config.toml";
        ensure!(
            around.peek().is_some(),
            Error::forbidden(format!("the host's folder {source} is not offered for mounts; {advice}"))
        );
        let read_only =
            || Error::forbidden(format!("the host's folder {source} is offered only for reading"));
        let (allowed, within) =
            around.find(|(folder, _)| folder.writable || !mount.is_writable()).ok_or_else(read_only)?;
        let folder = Folder::of_host(&allowed.path, within).map_err(|error| match error {
            forkling_volume::Errno::XDEV => {
                Error::forbidden(format!("{source} leads out of {}", allowed.path.display()))
            }
            other => invalid!("cannot mount {source}: {other}"),
        })?;
        Ok((source.clone(), folder.into()))
    }

    /// The volumes among `mounts` in which a guest can have deleted a file.
    pub fn writable(&self, project: &Project, mounts: &[Mount]) -> Vec<Arc<Folder>> {
        let own = mounts.iter().filter(|mount| !mount.is_of_host() && mount.is_writable());
        own.filter_map(|mount| Some(self.resolve(project, mount).ok()?.1)).collect()
    }
}
