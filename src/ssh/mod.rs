//! `ssh`: OpenSSH's client here and its server in the guest, joined through the agent. No port is opened.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::guest::{self, ExecOptions};
use crate::output::print;
use crate::session::Session;

/// Tells a sandbox from other hosts in ssh's configuration.
const SUFFIX: &str = ".forkling";

#[derive(Args)]
pub struct SshArguments {
    /// Print settings to include first in ~/.ssh/config, with which editors, rsync and Git reach each sandbox as SB.forkling
    #[arg(long, exclusive = true)]
    config: bool,
    /// Be ssh's ProxyCommand for this sandbox
    #[arg(long, value_name = "SB", exclusive = true)]
    proxy: Option<String>,
    /// What ssh takes, with [USER@]SB as the destination
    #[arg(value_name = "ARGUMENT", trailing_var_arg = true, allow_hyphen_values = true)]
    #[arg(required_unless_present_any = ["config", "proxy"])]
    arguments: Vec<String>,
}

pub fn ssh(session: &Session, SshArguments { config, proxy, arguments }: SshArguments) -> Result<u8> {
    let key = key_of(session)?;
    if let Some(host) = proxy {
        let public =
            fs::read_to_string(key.with_added_extension("pub")).context("cannot read the public key")?;
        let command = ["/bin/sh", "-c", include_str!("serve.sh"), "sh", public.trim()].map(str::to_owned);
        let options = ExecOptions { interactive: true, ..ExecOptions::default() };
        let sandbox = host.strip_suffix(SUFFIX).unwrap_or(&host);
        return session.with_agent(sandbox, |connect| guest::exec(connect, &options, &command));
    }
    let settings = settings(session, &key)?;
    if config {
        return print(format!("Host *{SUFFIX}\n    {}", settings.join("\n    "))).map(|()| 0);
    }
    // The user's own file is for other hosts, and could forward their agent to the guest.
    let path = key.with_file_name("config");
    let file = tempfile::NamedTempFile::new_in(key.parent().unwrap_or(&key))?;
    fs::write(&file, settings.join("\n") + "\n")?;
    file.persist(&path)?;
    Err(Command::new("ssh").arg("-F").arg(path).args(arguments).exec()).context(NO_CLIENT)
}

const NO_CLIENT: &str = "cannot run OpenSSH's client; install openssh-client";

/// The way to the guest is private already, and forks share their host key. So that key is not checked.
fn settings(session: &Session, key: &Path) -> Result<Vec<String>> {
    let text = |path: &Path| {
        let text = path.to_str().filter(|text| !text.contains(['"', '\\', '\n']) && !text.contains("${"));
        text.map(|text| text.replace('%', "%%")).with_context(|| format!("ssh cannot name the path {path:?}"))
    };
    let quoted = |path: &Path| Ok::<_, anyhow::Error>(format!("'{}'", text(path)?.replace('\'', r"'\''")));
    let [home, cache, program] =
        [session.home.path(), session.cache.path(), &std::env::current_exe()?].map(quoted);
    Ok(vec![
        format!(
            "ProxyCommand env FORKLING_HOME={} FORKLING_CACHE={} {} ssh --proxy '%n'",
            home?, cache?, program?
        ),
        format!("IdentityFile \"{}\"", text(key)?),
        "User root".to_owned(),
        "IdentitiesOnly yes".to_owned(),
        "ForwardAgent no".to_owned(),
        "StrictHostKeyChecking no".to_owned(),
        "UserKnownHostsFile /dev/null".to_owned(),
        "LogLevel ERROR".to_owned(),
    ])
}

/// The home's own key, made at first use.
fn key_of(session: &Session) -> Result<PathBuf> {
    let folder = session.home.path().join("ssh");
    if !folder.exists() {
        session.home.create()?;
        let made = tempfile::tempdir_in(session.home.path())?;
        let mut keygen = Command::new("ssh-keygen");
        keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "forkling", "-f"]).arg(made.path().join("key"));
        ensure!(keygen.status().context(NO_CLIENT)?.success(), "ssh-keygen failed");
        // This fails if another command was quicker.
        let moved = fs::rename(&made, &folder);
        ensure!(folder.exists(), "cannot create {}: {moved:?}", folder.display());
    }
    Ok(folder.join("key"))
}
