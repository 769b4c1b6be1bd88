//! `webhook add`, `ls` and `rm`.

use anyhow::{Context, Result};
use clap::Subcommand;
use forkling_engine::{WebhookInfo, WebhookOptions};
use forkling_server::Client;

use crate::output::{or_dash, print, printable, report_all, show};
use crate::session::Session;

const TYPE_PREFIX: &str = "sandbox.lifecycle.";

#[derive(Subcommand)]
pub enum WebhookCommand {
    /// Post later events to an address, in E2B's format, and print the webhook's id and its signing secret
    Add {
        url: String,
        #[arg(long)]
        name: Option<String>,
        /// Any of created, updated, paused, resumed, checkpointed and killed [default: all]
        #[arg(long = "event", value_name = "TYPE", value_delimiter = ',')]
        events: Vec<String>,
        /// Sign with the value of this variable [default: a random secret]
        #[arg(long, value_name = "NAME")]
        secret_env: Option<String>,
    },
    /// List webhooks, and why any is failing
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Remove webhooks
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

pub fn webhook(session: &Session, command: WebhookCommand) -> Result<u8> {
    match command {
        WebhookCommand::Add { url, name, events, secret_env } => {
            let mut options = WebhookOptions::default();
            options.url = Some(url);
            options.name = name;
            options.events = Some(
                events
                    .iter()
                    .map(|end| format!("{TYPE_PREFIX}{}", end.trim().trim_start_matches(TYPE_PREFIX)))
                    .collect(),
            );
            let read = |name| {
                std::env::var(&name)
                    .ok()
                    .with_context(|| format!("the variable {name} is not set, or is not UTF-8"))
            };
            options.signature_secret = secret_env.map(read).transpose()?;
            let WebhookInfo { id, signature_secret, .. } = session.client()?.create_webhook(&options)?;
            [id].into_iter().chain(signature_secret).try_for_each(print).map(|()| 0)
        }
        WebhookCommand::Ls { json } => {
            show(session.list(Client::webhooks)?, json, ["ID", "NAME", "URL", "EVENTS", "STATE"], |info| {
                let WebhookInfo { id, name, url, events, enabled, failure, .. } = info;
                let state = failure.map_or_else(
                    || if enabled { "on" } else { "off" }.to_owned(),
                    |why| format!("failing: {why}"),
                );
                let name = or_dash(Some(name).filter(|name| !name.is_empty()));
                [id, name, url, events.join(",").replace(TYPE_PREFIX, ""), state].map(|cell| printable(&cell))
            })
        }
        WebhookCommand::Rm { ids } => {
            let client = session.client()?;
            Ok(report_all(ids.iter().filter_map(|id| Some(client.remove_webhook(id).err()?.into()))))
        }
    }
}
