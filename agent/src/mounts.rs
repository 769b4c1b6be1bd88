//! The mounts of one step of a build. They leave nothing on the disk.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use forkling_archive::layer::resolve;
use forkling_protocol::{Mount, MountSource, STAGING};
use parking_lot::Mutex;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

/// In memory, which a build never saves from a guest that has run a step.
const SECRETS: &str = "/run/forkling/secrets";

static UNDO: Mutex<Vec<Undo>> = Mutex::new(Vec::new());

enum Undo {
    Unmount(PathBuf),
    /// A mount point that was missing, or a folder above it.
    Remove(PathBuf),
}

/// `secret` is read to its end.
pub fn add(
    Mount { source, target, read_only, owner, mode }: &Mount,
    mut secret: impl Read,
) -> io::Result<()> {
    let mut undo = UNDO.lock();
    let target = Path::new("/").join(resolve(Path::new("/"), Path::new(target))?);
    let path = match source {
        MountSource::Memory { bytes } => {
            make_mount_point(&target, true, &mut undo)?;
            let options = CString::new(bytes.map(|bytes| format!("size={bytes}")).unwrap_or_default())?;
            mount("tmpfs", &target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options)?;
            undo.push(Undo::Unmount(target));
            return Ok(());
        }
        MountSource::Staged { name } => Path::new(STAGING).join(name),
        MountSource::Secret => {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(SECRETS)?;
            let path = Path::new(SECRETS).join(undo.len().to_string());
            io::copy(&mut secret, &mut File::create_new(&path)?)?;
            path
        }
    };
    if !fs::exists(&path)? {
        fs::create_dir_all(&path)?;
    }
    owner.map_or(Ok(()), |(uid, gid)| chown(&path, Some(uid), Some(gid)))?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(&path, Permissions::from_mode(mode)))?;
    make_mount_point(&target, path.is_dir(), &mut undo)?;
    mount_bind(&path, &target)?;
    undo.push(Undo::Unmount(target.clone()));
    if *read_only {
        mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

fn make_mount_point(target: &Path, is_folder: bool, undo: &mut Vec<Undo>) -> io::Result<()> {
    let missing = Vec::from_iter(target.ancestors().take_while(|path| !path.exists()));
    for path in missing.into_iter().rev() {
        if is_folder || path != target { fs::create_dir(path) } else { File::create_new(path).map(drop) }?;
        undo.push(Undo::Remove(path.to_owned()));
    }
    Ok(())
}

pub fn remove_all() -> io::Result<()> {
    for step in std::mem::take(&mut *UNDO.lock()).into_iter().rev() {
        // The step may have unmounted it itself, or have put files of its own into that folder.
        match step {
            Undo::Unmount(path) => _ = unmount(&path, UnmountFlags::DETACH),
            Undo::Remove(path) => _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)),
        }
    }
    [STAGING, SECRETS].into_iter().filter(|path| Path::new(path).exists()).try_for_each(fs::remove_dir_all)
}
