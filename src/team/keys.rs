//! `key create`, `ls` and `revoke`.

use anyhow::Result;
use clap::Subcommand;
use forkling_engine::{KeyInfo, KeyOptions, Project, Role};

use crate::names::by_name;
use crate::output::{print, report_all, show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key and print it; it is stored only as a hash, and not shown again
    Create {
        /// Whose it is, or what for; events name it
        name: String,
        /// read-only, user or administrator
        #[arg(long, default_value = "user", value_parser = by_name::<Role>)]
        role: Role,
        /// [default: your key's]
        #[arg(long)]
        project: Option<Project>,
    },
    /// List a project's keys
    Ls {
        /// [default: your key's]
        #[arg(long)]
        project: Option<Project>,
        #[arg(long)]
        json: bool,
    },
    /// Revoke keys, and the tokens that they were given
    Revoke {
        #[arg(required = true, value_name = "NAME|ID")]
        keys: Vec<String>,
        /// [default: your key's]
        #[arg(long)]
        project: Option<Project>,
    },
}

pub fn key(session: &Session, command: KeyCommand) -> Result<u8> {
    match command {
        KeyCommand::Create { name, role, project } => {
            let mut options = KeyOptions::default();
            options.name = name;
            options.role = role;
            print(session.client_in(project)?.create_key(&options)?.key).map(|()| 0)
        }
        KeyCommand::Ls { project, json } => {
            let row = |KeyInfo { id, name, project, role, created_at, .. }| {
                [id, name, project.to_string(), role.to_string(), created_at]
            };
            show(session.client_in(project)?.keys()?, json, ["ID", "NAME", "PROJECT", "ROLE", "CREATED"], row)
        }
        KeyCommand::Revoke { keys, project } => {
            let client = session.client_in(project)?;
            Ok(report_all(keys.iter().filter_map(|key| Some(client.revoke_key(key).err()?.into()))))
        }
    }
}
