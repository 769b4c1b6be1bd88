//! Adds an account to an image that may have no `useradd`, nor even a shell.

use std::io::{Read, Write};

use forkling_protocol::stream::{DataReader, DataWriter};
use forkling_protocol::{Defaults, TreeOperation, client};

use super::{Builder, Stage, agent, defaults};
use crate::runtime::Vm;
use crate::{Error, Result};

pub(super) const USER: &str = "user";
const MAX_FILE: u64 = 16 << 20;

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

fn exists(guest: &Vm, path: &str) -> Result<bool> {
    Ok(client::describe(agent(guest)?, path)?.is_some())
}

/// The file's lines, or `fallback` if there is no such file.
fn lines(guest: &Vm, path: &str, fallback: &str) -> Result<Vec<String>> {
    if !exists(guest, path)? {
        return Ok(vec![fallback.to_owned()]);
    }
    let stream = client::open(agent(guest)?, path, TreeOperation::Download)?;
    let mut text = String::new();
    let read = DataReader::new(stream, |_| {}).take(MAX_FILE).read_to_string(&mut text);
    match read.map_err(Error::on_file("read", path.as_ref()))? as u64 {
        MAX_FILE => Err(invalid!("{path} is too large")),
        _ => Ok(text.lines().map(str::to_owned).collect()),
    }
}

fn write(guest: &Vm, path: &str, mode: u32, lines: &[String]) -> Result<()> {
    let mut stream = client::open(agent(guest)?, path, TreeOperation::Replace { mode: Some(mode) })?;
    let mut data = DataWriter::new(&stream);
    writeln!(data, "{}", lines.join("\n")).map_err(Error::on_file("write", path.as_ref()))?;
    data.finish()?;
    Ok(client::receive(&mut stream, |_| {}).map(drop)?)
}

fn field(line: &str, index: usize) -> &str {
    line.split(':').nth(index).unwrap_or_default()
}

/// Returns false if the account was there.
fn add(guest: &Vm, name: &str) -> Result<bool> {
    let mut accounts = lines(guest, "/etc/passwd", "root:*:0:0:root:/root:/bin/sh")?;
    if accounts.iter().any(|line| field(line, 0) == name) {
        return Ok(false);
    }
    let mut groups = lines(guest, "/etc/group", "root:*:0:")?;
    let taken: std::collections::HashSet<_> =
        accounts.iter().chain(&groups).map(|line| field(line, 2)).collect();
    let id = (1000..u32::MAX).map(|id| id.to_string()).find(|id| !taken.contains(&**id)).unwrap_or_default();
    let group = groups.iter().find(|line| field(line, 0) == name).map(|line| field(line, 2).to_owned());
    let shell = if exists(guest, "/bin/bash")? { "/bin/bash" } else { "/bin/sh" };
    // With `*` for a password, the account needs no line in /etc/shadow.
    accounts.push(format!("{name}:*:{id}:{}::/home/{name}:{shell}", group.as_ref().unwrap_or(&id)));
    if group.is_none() {
        groups.push(format!("{name}:*:{id}:"));
    }
    write(guest, "/etc/passwd", 0o644, &accounts)?;
    write(guest, "/etc/group", 0o644, &groups)?;
    if name == USER {
        // For when a later step installs sudo.
        client::make_folder(agent(guest)?, "/etc/sudoers.d")?;
        let rules = [format!("{USER} ALL=(ALL:ALL) NOPASSWD: ALL"), "Defaults !fqdn".to_owned()];
        write(guest, "/etc/sudoers.d/user", 0o440, &rules)?;
    }
    Ok(true)
}

impl Builder<'_> {
    pub(super) fn add_account(&mut self, stage: &mut Stage, name: &str) -> Result<()> {
        let after = defaults(&stage.config);
        self.change(stage, &("account", name, &after), |this, files| {
            let guest = this.guest_at(files)?;
            if add(&guest, name)? {
                client::make_folder(agent(&guest)?, "/home")?;
                // A working folder is made for its user.
                let user = Some(name.to_owned());
                let workdir = Some(format!("/home/{name}"));
                client::set_defaults(agent(&guest)?, &Defaults { user, workdir, ..Defaults::default() })?;
            }
            Ok(client::set_defaults(agent(&guest)?, &after)?)
        })
    }
}
