//! A Dockerfile's stages. Only those that the target needs are built.

use std::collections::HashMap;
use std::path::Path;

use forkling_protocol::Command;
use forkling_sources::dockerfile::{Dockerfile, Instruction, Step, Variables};

use super::{Builder, Stage};
use crate::template::options::parse_dockerfile;
use crate::{Result, is_built_in, split_template};

struct Plan<'a> {
    file: &'a Dockerfile,
    context: Option<&'a Path>,
    given: &'a Variables,
    globals: Variables,
    /// Each with its ARGs, which a stage that is built on it inherits.
    done: HashMap<usize, (Stage, Variables)>,
}

impl Builder<'_> {
    pub(super) fn dockerfile(
        &mut self,
        text: &str,
        context: Option<&Path>,
        given: &Variables,
        target: Option<&str>,
    ) -> Result<Stage> {
        let (file, index) = parse_dockerfile(text, target)?;
        let is_declared = |name: &String| {
            let mut steps = file.args.iter().chain(file.stages.iter().flat_map(|stage| &stage.steps));
            steps.any(|step| matches!(&step.instruction, Instruction::Arg(args) if args.iter().any(|arg| arg.0 == *name)))
        };
        for name in given.keys().filter(|name| !is_declared(name)) {
            self.say(false, format!("the Dockerfile has no ARG {name}, so its value is not used"));
        }
        let mut plan =
            Plan { file: &file, context, given, globals: file.global_args(given)?, done: HashMap::new() };
        Ok(self.stage(&mut plan, index)?.0)
    }

    fn stage(&mut self, plan: &mut Plan<'_>, index: usize) -> Result<(Stage, Variables)> {
        if let Some(done) = plan.done.get(&index) {
            return Ok(done.clone());
        }
        let file = plan.file;
        let written = &plan.file.stages[index];
        let title = |number: usize, line: usize, text: &str| {
            let name = written.name.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
            format!("[{name}{number}/{}] line {line}: {text}", written.steps.len() + 1)
        };
        let base = file.base(written, &plan.globals)?;
        let earlier = file.stage(&base, index).map(|earlier| self.stage(plan, earlier)).transpose()?;
        let (mut stage, mut args) = self
            .titled(&title(1, written.line, &format!("FROM {base}")), |this| {
                earlier.map_or_else(|| Ok((this.outside(&base)?, Variables::new())), Ok)
            })?;
        let mut has_cmd = false;
        for (step @ Step { line, text, .. }, number) in written.steps.iter().zip(2..) {
            let instruction = file.expand(step, &stage.variables(&args))?;
            let source = match &instruction {
                Instruction::Copy(copy) => copy.from.as_ref().and_then(|name| file.stage(name, index)),
                _ => None,
            };
            let source = source.map(|earlier| self.stage(plan, earlier)).transpose()?;
            self.titled(&title(number, *line, text), |this| {
                let config = &mut stage.config;
                match instruction {
                    Instruction::Run(command) => {
                        let command = Command {
                            argv: command.argv(&config.shell),
                            env: args.clone().into_iter().chain(config.env.clone()).collect(),
                            cwd: Some(config.workdir.clone().unwrap_or_else(|| "/".to_owned())),
                            user: config.user.clone(),
                            ..Command::default()
                        };
                        this.run(&mut stage, &command)?;
                    }
                    Instruction::Copy(mut copy) => {
                        copy.destination = stage.locate(&copy.destination, "/");
                        match (source, &copy.from, plan.context) {
                            (Some((source, _)), ..) => this.copy_from(&mut stage, &source, &copy)?,
                            (None, Some(name), _) if file.stage(name, file.stages.len()).is_some() => {
                                return Err(invalid!("the stage {name} must come before this one"));
                            }
                            (None, Some(name), _) => {
                                let source = this.outside(name)?;
                                this.copy_from(&mut stage, &source, &copy)?;
                            }
                            (None, None, Some(context)) => this.copy(&mut stage, context, &copy)?,
                            (None, None, None) => return Err(invalid!("the build has no context")),
                        }
                    }
                    Instruction::Workdir(folder) => {
                        let folder = stage.locate(&folder, "/");
                        this.set_workdir(&mut stage, &folder)?;
                    }
                    Instruction::Env(pairs) => {
                        // Or an inherited value would override this one in the start command.
                        stage.launch.env.retain(|name, _| pairs.iter().all(|(set, _)| set != name));
                        config.env.extend(pairs);
                    }
                    Instruction::Arg(declared) => {
                        for (name, default) in declared {
                            let value =
                                plan.given.get(&name).or(default.as_ref()).or(plan.globals.get(&name));
                            args.extend(value.cloned().map(|value| (name, value)));
                        }
                    }
                    Instruction::User(user) => config.user = Some(user),
                    Instruction::Shell(shell) => config.shell = shell,
                    Instruction::Cmd(command) => {
                        config.cmd = command.argv(&config.shell);
                        has_cmd = true;
                        stage.sets_command = true;
                    }
                    Instruction::Entrypoint(command) => {
                        // The base's CMD was meant for another program.
                        config.cmd.retain(|_| has_cmd);
                        config.entrypoint = command.argv(&config.shell);
                        stage.sets_command = true;
                    }
                    Instruction::NoEffect => {}
                }
                Ok(())
            })?;
        }
        plan.done.insert(index, (stage.clone(), args.clone()));
        Ok((stage, args))
    }

    /// What a name that is no stage stands for: a template if there is one, and else an image.
    fn outside(&mut self, name: &str) -> Result<Stage> {
        // Or `FROM python` would mean something else the second time that `python` is built.
        let is_own = split_template(name).is_ok_and(|(bare, tag)| {
            let tag = tag.unwrap_or(crate::DEFAULT_TAG).to_owned();
            self.options.name_and_tags().is_ok_and(|(own, tags)| own == bare && tags.contains(&tag))
        });
        match name {
            "scratch" => self.default_disk(None),
            _ if is_built_in(name) || !is_own && self.templates.find(name).is_ok() => self.template(name),
            _ => self.image(name),
        }
    }
}
