//! The guest's mounts, kept as the host says that they should be.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use forkling_protocol::Reply;
use forkling_protocol::volume::{MountPoint, VolumeRequest};
use fuser::{Config, Session, SessionACL};
use parking_lot::Mutex;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::filesystem::HostFolder;
use super::link::Link;
use crate::answer::{Connection, Context, Result, reply, unsupported};
use crate::pool;

struct Mounted {
    point: MountPoint,
    link: Arc<Link>,
}

#[derive(Default)]
pub struct Mounts(Mutex<Vec<Mounted>>);

impl Mounts {
    pub fn handle(&self, connection: &Connection, request: VolumeRequest) -> Result<()> {
        match request {
            VolumeRequest::Attach(point) => {
                let link = self.mount(point)?;
                reply(connection, &Reply::Done).map(|()| link.attach(connection.clone()))
            }
            VolumeRequest::Hold => self.hold(connection),
            VolumeRequest::Unknown => Err(unsupported()),
        }
    }

    /// Unmounts all but `wanted`. Files that are open there fail from then on.
    pub fn keep_only(&self, wanted: &[MountPoint]) {
        self.0.lock().retain(|mounted| wanted.contains(&mounted.point));
    }

    fn mount(&self, point: MountPoint) -> Result<Arc<Link>> {
        let mut all = self.0.lock();
        if let Some(mounted) = all.iter().find(|mounted| mounted.point == point) {
            return Ok(mounted.link.clone());
        }
        // One above or below it is from before a rollback or a fork, and is about to go.
        let overlaps = |other: &str| {
            let [own, other] = [&*point.path, other].map(std::path::Path::new);
            own.starts_with(other) || other.starts_with(own)
        };
        all.retain(|mounted| !overlaps(&mounted.point.path));
        let link = Arc::<Link>::default();
        let device = mount_fuse(&point).context(format_args!("cannot mount on {}", point.path))?;
        all.push(Mounted { point, link: link.clone() });
        let folder = HostFolder::new(link.clone());
        // It ends when the last file of an unmounted folder is closed.
        pool::run(move || {
            _ = Session::from_fd(folder, device.into(), SessionACL::All, Config::default())
                .and_then(Session::run)
        })?;
        Ok(link)
    }

    fn hold(&self, connection: &Connection) -> Result<()> {
        let links = Vec::from_iter(self.0.lock().iter().map(|mounted| mounted.link.clone()));
        let held = Vec::from_iter(links.iter().map(|link| link.hold()));
        let replied = reply(connection, &Reply::Done);
        // A host that has waited too long for the reply has sent its byte all the same.
        if (&**connection).read_exact(&mut [0]).is_err() {
            for (link, (_, lost)) in links.iter().zip(&held) {
                lost.iter().for_each(|lost| link.detach(lost));
            }
        }
        replied
    }
}

fn mount_fuse(point: &MountPoint) -> io::Result<File> {
    fs::create_dir_all(&point.path)?;
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let options = "rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions";
    let options = CString::new(format!("fd={},{options}", device.as_raw_fd()))?;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    flags.set(MountFlags::RDONLY, point.read_only);
    mount("forkling", &point.path, "fuse", flags, &*options)?;
    Ok(device)
}

impl Drop for Mounted {
    fn drop(&mut self) {
        self.link.close();
        // The guest's root may have unmounted it already.
        let _ = unmount(&self.point.path, UnmountFlags::DETACH);
    }
}
