//! RUN and WORKDIR, whichever way they were written.

use forkling_protocol::{Command, client};
use forkling_sources::dockerfile::Variables;

use super::mounts::Planned;
use super::{Builder, Stage, defaults};
use crate::{Result, Traffic};

/// What a RUN has besides its command.
#[derive(Default)]
pub(super) struct Surroundings<'a> {
    pub mounts: Vec<Planned<'a>>,
    pub is_offline: bool,
    /// More variables. Like secrets, they are no part of the cache's key.
    pub proxies: Variables,
}

impl Builder<'_> {
    pub(super) fn run(
        &mut self,
        stage: &mut Stage,
        command: &Command,
        around: Surroundings<'_>,
    ) -> Result<()> {
        let Surroundings { mounts, is_offline, proxies } = around;
        let keys =
            Vec::from_iter(mounts.iter().map(|it| (&it.mount, it.files.as_ref().map(|files| &files.key))));
        self.change(stage, &("run", command, keys, is_offline), |this, files| {
            let tars = mounts.iter().map(|mount| this.fetch_mount(mount)).collect::<Result<Vec<_>>>()?;
            let guest = this.guest_at(files)?;
            if is_offline {
                let narrowing = Traffic::closed().narrowing()?;
                guest.link.set_policy(forkling_net::Policy { narrowing, ..Default::default() });
            }
            let env = proxies.into_iter().chain(command.env.clone()).collect();
            let mut command = Command { env, ..command.clone() };
            for (mount, tar) in mounts.iter().map(|planned| &planned.mount).enumerate().zip(tars) {
                this.mount(&guest, mount, tar, &mut command)?;
            }
            this.execute(&guest, &command, true)?.check("it")?;
            this.unmount(&guest, &mounts)
        })?;
        // What the command left running or in memory would be missing after a hit in the cache.
        self.end_guest();
        Ok(())
    }

    /// `folder` starts at the root.
    pub(super) fn set_workdir(&mut self, stage: &mut Stage, folder: &str) -> Result<()> {
        let mut parts = Vec::new();
        for part in folder.split('/').filter(|part| !["", "."].contains(part)) {
            if part == ".." { _ = parts.pop() } else { parts.push(part) }
        }
        stage.config.workdir = Some(format!("/{}", parts.join("/")));
        let defaults = defaults(&stage.config);
        self.change(stage, &("workdir", &defaults), |this, files| {
            Ok(client::set_defaults(this.agent_at(files)?, &defaults)?)
        })
    }
}
