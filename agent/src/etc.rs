//! The agent's lines in `/etc`: the host name, the machine id and the name server.
//!
//! The files are ordinary ones on the disk. A user may edit or replace them, and a fork changes only the agent's line.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use forkling_protocol::Identity;
use forkling_protocol::network::GATEWAY;

const HOSTNAME: &str = "/etc/hostname";
const HOSTS: &str = "/etc/hosts";
const MACHINE_ID: &str = "/etc/machine-id";
const RESOLV_CONF: &str = "/etc/resolv.conf";

const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// Makes the files usable, whatever an image has in their place.
pub fn prepare() -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    for path in [HOSTNAME, HOSTS, MACHINE_ID, RESOLV_CONF] {
        if fs::symlink_metadata(path).is_ok_and(|found| found.is_symlink()) {
            fs::remove_file(path)?;
        }
    }
    let server = GATEWAY.to_string();
    edit(RESOLV_CONF, |old| {
        if has_word(old, &server) { old.to_vec() } else { format!("nameserver {server}\n").into() }
    })?;
    edit(HOSTS, |old| if has_word(old, "localhost") { old.to_vec() } else { [LOCALHOST, old].concat() })
}

/// The host name that the disk had at its last use.
pub fn stored_hostname() -> String {
    let stored = open(HOSTNAME).and_then(io::read_to_string);
    stored.unwrap_or_default().trim().to_owned()
}

/// Writes every file that it can. One that the user has removed comes back.
pub fn write_identity(identity: &Identity, old_hostname: &str) -> io::Result<()> {
    let old_line = hosts_line(old_hostname);
    let new_line = hosts_line(&identity.hostname);
    let hosts = edit(HOSTS, |old| replace_line(old, &old_line, &new_line));
    let hostname = edit(HOSTNAME, |_| format!("{}\n", identity.hostname).into());
    let machine_id = edit(MACHINE_ID, |_| format!("{}\n", identity.machine_id).into());
    hosts.and(hostname).and(machine_id)
}

/// Writes to the disk what [`write_identity`] left in the cache.
pub fn sync() -> io::Result<()> {
    [HOSTS, HOSTNAME, MACHINE_ID].into_iter().try_for_each(|path| open(path)?.sync_all())
}

/// The contents of the file at `path` without the agent's line, or `None` if it is no file that has one.
pub fn without_identity(path: &Path, identity: &Identity) -> io::Result<Option<Vec<u8>>> {
    let line = match path.to_str() {
        Some(HOSTS) => hosts_line(&identity.hostname),
        Some(HOSTNAME) => format!("{}\n", identity.hostname),
        Some(MACHINE_ID) => format!("{}\n", identity.machine_id),
        _ => return Ok(None),
    };
    Ok(Some(replace_line(&fs::read(path)?, &line, "")))
}

fn hosts_line(hostname: &str) -> String {
    format!("127.0.1.1\t{hostname}\n")
}

/// Whether a line has `word` outside a comment.
fn has_word(text: &[u8], word: &str) -> bool {
    let text = String::from_utf8_lossy(text);
    let mut words =
        text.lines().filter_map(|line| line.split(['#', ';']).next()).flat_map(str::split_whitespace);
    words.any(|found| found == word)
}

/// Puts `new` in place of the line `old`, or else at the end.
fn replace_line(text: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut lines: Vec<&[u8]> = text.split_inclusive(|byte| *byte == b'\n').collect();
    match lines.iter_mut().find(|line| **line == old.as_bytes()) {
        Some(line) => *line = new.as_bytes(),
        None if new.is_empty() => {}
        None if text.last().is_some_and(|last| *last != b'\n') => lines.extend([b"\n", new.as_bytes()]),
        None => lines.push(new.as_bytes()),
    }
    lines.concat()
}

/// A pipe in a file's place must not block the agent.
fn open(path: &str) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

/// Writes in place, from the first byte that differs. That needs no free block, and readers never find the file empty.
fn edit(path: &str, change: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
    let file = open(path)?;
    let mut old = Vec::new();
    // A device in its place has no length, but may have no end either.
    (&file).take(file.metadata()?.len()).read_to_end(&mut old)?;
    let new = change(&old);
    let same = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    file.write_all_at(&new[same..], same as u64)?;
    if new.len() < old.len() {
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_and_keeps_the_users_lines() {
        let renamed = |hosts: &[u8]| replace_line(hosts, &hosts_line("parent"), &hosts_line("child"));
        assert_eq!(
            renamed(b"127.0.1.1\tparent\n127.0.1.1 db # \xe9"),
            b"127.0.1.1\tchild\n127.0.1.1 db # \xe9"
        );
        assert_eq!(renamed(b"10.0.0.1 db"), b"10.0.0.1 db\n127.0.1.1\tchild\n");
        assert_eq!(renamed(b""), b"127.0.1.1\tchild\n");
    }

    #[test]
    fn a_word_in_a_comment_does_not_count() {
        assert!(has_word(b"::1 ip6-localhost localhost\r\n", "localhost"));
        assert!(!has_word(b"# 127.0.0.1 localhost\n::1 ip6-localhost", "localhost"));
    }
}
