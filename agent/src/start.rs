//! What follows every boot and restore: the clock, the kernel's randomness and the identity.
//!
//! This is on the path of every resume and fork, so all files are open already and in memory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use forkling_protocol::network::GATEWAY;
use forkling_protocol::{Identity, Start};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::boot::RUN;
use crate::failure::{Context, Result};
use crate::sys;

const MAX_HOSTNAME: usize = 64;

/// Marks the one line of /etc/hosts that is ours.
const OWN_ADDRESS: &str = "127.0.1.1";

pub struct Machine {
    random: File,
    hostname: File,
    hosts: File,
    machine_id: File,
}

impl Machine {
    pub fn new() -> Result<Self> {
        let mut hosts = fs::read_to_string("/etc/hosts").unwrap_or_default();
        if !hosts.split_whitespace().any(|word| word == "localhost") {
            hosts.insert_str(0, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
        }
        shadow("resolv.conf", &format!("nameserver {GATEWAY}\n"))
            .context("cannot set up /etc/resolv.conf")?;
        Ok(Self {
            random: File::open("/dev/urandom").context("cannot open /dev/urandom")?,
            hostname: shadow("hostname", "").context("cannot set up /etc/hostname")?,
            hosts: shadow("hosts", &hosts).context("cannot set up /etc/hosts")?,
            machine_id: shadow("machine-id", "").context("cannot set up /etc/machine-id")?,
        })
    }

    pub fn start(&self, start: &Start) -> Result<()> {
        let (seconds, nanos) = (start.unix_nanos / 1_000_000_000, start.unix_nanos % 1_000_000_000);
        let now = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: nanos.cast_signed() };
        clock_settime(ClockId::Realtime, now).context("cannot set the clock")?;
        sys::reseed(&self.random, start.seed).context("cannot reseed the kernel")?;
        match &start.identity {
            Some(identity) => self.adopt(identity).context("cannot set the host name and machine id"),
            None => Ok(()),
        }
    }

    fn adopt(&self, Identity { hostname, machine_id }: &Identity) -> io::Result<()> {
        let hostname = &hostname[..hostname.floor_char_boundary(MAX_HOSTNAME)];
        rustix::system::sethostname(hostname.as_bytes())?;
        let mut hosts = vec![0; self.hosts.metadata()?.len().try_into().map_err(io::Error::other)?];
        let length = self.hosts.read_at(&mut hosts, 0)?;
        let hosts = with_hostname(&String::from_utf8_lossy(&hosts[..length]), hostname);
        // A user who has filled /run may lose these files, but can still fork the sandbox.
        let _ = rewrite(&self.hosts, &hosts);
        let _ = rewrite(&self.hostname, &format!("{hostname}\n"));
        let _ = rewrite(&self.machine_id, &format!("{machine_id}\n"));
        Ok(())
    }
}

/// Mounts a file in memory over the one in /etc.
fn shadow(name: &str, contents: &str) -> io::Result<File> {
    let (source, target) = (format!("{RUN}/{name}"), format!("/etc/{name}"));
    fs::write(&source, contents)?;
    if !fs::symlink_metadata(&target).is_ok_and(|metadata| metadata.is_file()) {
        fs::create_dir_all("/etc")?;
        let _ = fs::remove_file(&target);
        File::create_new(&target)?;
    }
    rustix::mount::mount_bind(&source, &target)?;
    File::options().read(true).write(true).open(source)
}

/// Truncating last reuses the file's page, and readers never find it empty.
fn rewrite(file: &File, contents: &str) -> io::Result<()> {
    file.write_all_at(contents.as_bytes(), 0)?;
    file.set_len(contents.len() as u64)
}

fn with_hostname(hosts: &str, hostname: &str) -> String {
    let kept = hosts.lines().filter(|line| line.split_whitespace().next() != Some(OWN_ADDRESS));
    kept.flat_map(|line| [line, "\n"]).chain([OWN_ADDRESS, "\t", hostname, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_new_name_replaces_the_old_and_keeps_the_users_lines() {
        let hosts = super::with_hostname("127.0.1.1\tparent\n127.0.1.10 db", "child");
        assert_eq!(hosts, "127.0.1.10 db\n127.0.1.1\tchild\n");
    }
}
