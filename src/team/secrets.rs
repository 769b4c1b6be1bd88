//! `secret set`, `ls` and `rm`. A value is never an argument, where other users and the shell's history would see it.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use forkling_engine::{ErrorKind, SecretInfo, SecretOptions};
use forkling_server::Client;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::config;
use crate::output::{or_dash, print, printable, report_all, show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store a value from standard input, and print the placeholder that guests see instead
    Set {
        name: String,
        /// The domains that may get it, such as api.github.com or *.example.com [default: as before]
        #[arg(long = "host", value_name = "DOMAIN", value_delimiter = ',')]
        hosts: Vec<String>,
        /// Take the value from this variable instead
        #[arg(long, value_name = "NAME")]
        from_env: Option<String>,
    },
    /// List secrets, without their values
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Delete secrets
    Rm {
        #[arg(required = true, value_name = "NAME")]
        secrets: Vec<String>,
    },
}

/// A terminal does not show what is typed.
fn read_value() -> io::Result<String> {
    if !io::stdin().is_terminal() {
        return io::read_to_string(io::stdin());
    }
    eprint!("Value: ");
    let before = tcgetattr(io::stdin())?;
    let mut hidden = before.clone();
    hidden.local_modes = hidden.local_modes.difference(LocalModes::ECHO).union(LocalModes::ECHONL);
    tcsetattr(io::stdin(), OptionalActions::Now, &hidden)?;
    let mut line = String::new();
    let read = io::stdin().read_line(&mut line);
    tcsetattr(io::stdin(), OptionalActions::Now, &before)?;
    read.map(|_| line)
}

pub fn secret(session: &Session, command: SecretCommand) -> Result<u8> {
    match command {
        SecretCommand::Set { name, hosts, from_env } => {
            let client = session.client()?;
            let mut options = SecretOptions::default();
            options.hosts = Some(config::destinations(&hosts)).filter(|_| !hosts.is_empty());
            let is_new = || client.secret(&name).is_err_and(|error| error.kind() == ErrorKind::NotFound);
            ensure!(
                options.hosts.is_some() || !is_new(),
                "a new secret needs --host, for the domains that may get it"
            );
            let value = match from_env {
                Some(variable) => std::env::var(&variable)
                    .ok()
                    .with_context(|| format!("the variable {variable} is not set, or is not UTF-8"))?,
                None => read_value().context("cannot read the value, which must be UTF-8 text")?,
            };
            // A header's value has no space at its ends.
            value.trim_start_matches('\u{feff}').trim().clone_into(&mut options.value);
            print(client.set_secret(&name, &options)?.placeholder).map(|()| 0)
        }
        SecretCommand::Ls { json } => {
            show(session.list(Client::secrets)?, json, ["NAME", "HOSTS", "VERSION", "UPDATED"], |info| {
                let SecretInfo { name, hosts, version, updated_at, .. } = info;
                [
                    name,
                    or_dash((!hosts.is_empty()).then(|| printable(&hosts.join(",")))),
                    version.to_string(),
                    updated_at,
                ]
            })
        }
        SecretCommand::Rm { secrets } => {
            let client = session.client()?;
            Ok(report_all(secrets.iter().filter_map(|name| Some(client.remove_secret(name).err()?.into()))))
        }
    }
}
