//! A list of steps with the conventions of E2B's builds: the account `user`, its home, and Bash.

use forkling_protocol::Command;
use forkling_sources::Chmod;
use forkling_sources::dockerfile::{self, Copy, Dockerfile, Instruction, Variables};

use super::files::Place;
use super::instructions::Surroundings;
use super::{Builder, Stage, account};
use crate::{Action, Base, Error, Result, Step};

/// The image's variables, and over them those that steps have set.
fn environment(stage: &Stage) -> Variables {
    stage.config.env.clone().into_iter().chain(stage.launch.env.clone()).collect()
}

/// Bash where the image has it. A login would undo a PATH that the image or a step has set.
fn shell(stage: &Stage) -> Vec<String> {
    let login = if environment(stage).contains_key("PATH") { "" } else { "-l " };
    let choose = format!(r#"[ -x /bin/bash ] && exec /bin/bash {login}-c "$0"; exec /bin/sh -c "$0""#);
    vec!["/bin/sh".to_owned(), "-c".to_owned(), choose]
}

/// By convention, since a cached step has no guest to ask.
fn home(stage: &Stage) -> String {
    match stage.config.user.as_deref().and_then(|user| user.split(':').next()) {
        None | Some("root" | "0") => "/root".to_owned(),
        Some(user) => format!("/home/{user}"),
    }
}

/// Replaces variables, and leaves quotes and backslashes as they are.
fn expand(value: &str, variables: &Variables) -> String {
    let quoted = format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""));
    let instruction = Instruction::Env(vec![("V".into(), quoted)]);
    let step = dockerfile::Step { line: 0, text: String::new(), instruction };
    match (Dockerfile { escape: '\\', args: Vec::new(), stages: Vec::new() }).expand(&step, variables) {
        Ok(Instruction::Env(mut pairs)) if pairs.len() == 1 => pairs.remove(0).1,
        _ => value.to_owned(),
    }
}

/// Values are left out, since secrets are often passed as variables.
fn title(action: &Action) -> String {
    match action {
        Action::Run { command, .. } => format!("RUN {}", command.replace('\n', " ")),
        Action::Copy { source, destination, .. } => format!("COPY {source} {destination}"),
        Action::Env(pairs) => {
            format!("ENV {}", Vec::from_iter(pairs.iter().map(|(name, _)| &**name)).join(" "))
        }
        Action::Workdir(folder) => format!("WORKDIR {folder}"),
        Action::User(user) => format!("USER {user}"),
    }
}

impl Builder<'_> {
    pub(super) fn steps(&mut self, base: &Base, steps: &[Step]) -> Result<Stage> {
        let (Base::Image(name) | Base::Template(name)) = base;
        let mut stage = self.titled(&format!("FROM {name}"), |this| {
            let mut stage = match base {
                Base::Template(_) => this.template_or_checkpoint(name)?,
                Base::Image(_) => {
                    let mut stage = this.image(name)?;
                    stage.config.user = None;
                    stage.config.workdir = None;
                    stage
                }
            };
            if stage.launch.warm_up.is_none() {
                this.add_account(&mut stage, account::USER)?;
            }
            stage.config.user.get_or_insert_with(|| account::USER.to_owned());
            Ok(stage)
        })?;
        for (Step { action, force }, number) in steps.iter().zip(1..) {
            self.force |= force;
            let title = format!("[{number}/{}] {}", steps.len(), title(action));
            self.titled(&title, |this| this.act(&mut stage, action.clone()))?;
        }
        stage.config.shell = shell(&stage);
        Ok(stage)
    }

    fn act(&mut self, stage: &mut Stage, action: Action) -> Result<()> {
        match action {
            Action::Run { command, user } => {
                let command = Command {
                    argv: [shell(stage), vec![command]].concat(),
                    env: environment(stage),
                    cwd: Some(stage.config.workdir.clone().unwrap_or_else(|| ".".to_owned())),
                    user: user.or(stage.config.user.clone()),
                    ..Command::default()
                };
                self.run(stage, &command, Surroundings::default())
            }
            Action::Copy { archive, source, destination, owner, mode } => {
                mode.as_deref().map(str::parse::<Chmod>).transpose().map_err(Error::invalid)?;
                let destination = stage.locate(&destination, &home(stage));
                let chown = owner.or(stage.config.user.clone());
                let copy = Copy { sources: vec![source], destination, chown, chmod: mode, ..Copy::default() };
                self.copy(stage, Place::Context(&archive), copy)
            }
            Action::Env(pairs) => {
                let mut variables = stage.variables(&[("HOME".to_owned(), home(stage))].into());
                variables.extend(stage.launch.env.clone());
                let expanded = pairs.into_iter().map(|(name, value)| (name, expand(&value, &variables)));
                stage.launch.env.extend(expanded);
                Ok(())
            }
            Action::Workdir(folder) => self.set_workdir(stage, &stage.locate(&folder, &home(stage))),
            Action::User(user) => {
                if user != "root" && user != account::USER && account::is_name(&user) {
                    self.add_account(stage, &user)?;
                }
                stage.config.user = Some(user);
                Ok(())
            }
        }
    }
}
