//! Builds the disk from layers and selections, beneath the agent's own mounts.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::thread;

use forkling_archive::layer::{self, Overrides};
use forkling_protocol::stream::{DataReader, DataWriter};
use forkling_protocol::{Choice, FailureKind, ImageRequest, Placement, Reply};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::answer::{Context, Result, failure, reply, unsupported};
use crate::start::Machine;
use crate::{defaults, mounts, users};

pub fn handle(machine: &Machine, connection: &File, request: ImageRequest) -> Result<()> {
    match request {
        ImageRequest::Layer => {
            receive(connection, "cannot apply the layer", |disk, tar| layer::apply(disk, tar))?;
            defaults::mark_custom_disk().context("cannot apply the layer")?;
            machine.repair_etc();
            fill_run();
        }
        ImageRequest::Place(Placement { destination, owner, mode }) => {
            let mode = mode.map(|mode| mode.parse()).transpose().context("cannot copy")?;
            let overrides = Overrides { owner: owner.as_deref().map(users::find_owner).transpose()?, mode };
            // The default disks have this folder, so the build is from scratch or from an image.
            let is_custom = !Path::new("/usr").exists();
            receive(connection, "cannot copy", |disk, tar| layer::place(disk, &destination, overrides, tar))?;
            machine.repair_etc();
            if is_custom {
                defaults::mark_custom_disk().context("cannot copy")?;
            }
            let resolved = layer::resolve(Path::new("/"), Path::new(&destination));
            if resolved.is_ok_and(|path| path.starts_with("run")) {
                fill_run();
            }
        }
        ImageRequest::Gather(choice) => {
            let mut out = DataWriter::new(connection);
            layer::gather(&Disk::open()?.path(), &choice, &mut out).context("cannot copy from the stage")?;
            return out.finish();
        }
        ImageRequest::Mount(mount) => {
            let what = format!("cannot mount on {}", mount.target);
            receive(connection, &what, |_, secret| mounts::add(&mount, secret))?;
        }
        ImageRequest::Unmount => mounts::remove_all().context("cannot remove the step's mounts")?,
        ImageRequest::SetDefaults(new) => {
            if let Some(workdir) = &new.workdir {
                // A Dockerfile may name a user before it makes the account.
                let owner =
                    new.user.as_deref().and_then(|user| users::find_owner(user).ok()).unwrap_or((0, 0));
                layer::make_folder(Path::new("/"), Path::new(workdir), owner)
                    .context(format_args!("cannot create {workdir}"))?;
            }
            defaults::set(new).context("cannot save the image's defaults")?;
        }
        ImageRequest::Defaults => return reply(connection, &Reply::Defaults((*defaults::get()).clone())),
        ImageRequest::Unknown => return Err(unsupported()),
    }
    reply(connection, &Reply::Done)
}

/// Copies what the disk has in /run into the memory that is mounted over it. Servers such as
/// PostgreSQL expect their folder there. If that fails, the guest is still of use.
pub fn fill_run() {
    let copy = || {
        let disk = Disk::open().map_err(io::Error::other)?;
        let (mut reader, writer) = io::pipe()?;
        let choice = Choice { sources: vec!["run".into()], ..Choice::default() };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || layer::gather(&disk.path(), &choice, writer))?;
            let placed = layer::place(Path::new("/"), "run/", Overrides::default(), &mut reader);
            drop(reader);
            placed
        })
    };
    if let Err(error) = copy() {
        eprintln!("forkling-agent warns: cannot fill /run from the disk: {error}");
    }
}

fn receive(
    connection: &File,
    what: &str,
    unpack: impl FnOnce(&Path, &mut dyn Read) -> io::Result<()>,
) -> Result<()> {
    let mut tar = DataReader::new(connection, drop);
    match unpack(&Disk::open()?.path(), &mut tar) {
        Err(error) if error.kind() == ErrorKind::StorageFull => {
            let message = format!("{what}, as the sandbox's disk is full: {error}");
            return Err(failure(FailureKind::DiskFull, message));
        }
        unpacked => unpacked.context(what)?,
    }
    // The host only ends the data once it has checked the digests.
    io::copy(&mut tar, &mut io::sink()).map(drop).context(what)
}

/// The root file system, without anything that is mounted on it.
struct Disk(OwnedFd);

impl Disk {
    fn open() -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        open_tree(CWD, "/", flags).map(Self).context("cannot open the disk")
    }

    /// It lasts as long as `self`. The dot keeps it from being taken for a link.
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/.", self.0.as_raw_fd()).into()
    }
}
