//! A Dockerfile's stages. Only those that the target needs are built.

use std::collections::HashMap;
use std::path::Path;

use forkling_protocol::Command;
use forkling_sources::dockerfile::{
    Copy, Dockerfile, Instruction, MountKind, RunFlags, Step, Variables, is_proxy_argument,
};

use super::files::Place;
use super::instructions::Surroundings;
use super::mounts::Planned;
use super::{Builder, Stage};
use crate::template::options::parse_dockerfile;
use crate::{Result, is_built_in, is_reserved, split_template};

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
        for name in given.keys().filter(|name| !is_declared(name) && !is_proxy_argument(name)) {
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
            for earlier in instruction.reads().iter().filter_map(|name| file.stage(name, index)) {
                self.stage(plan, earlier)?;
            }
            self.titled(&title(number, *line, text), |this| {
                let config = &mut stage.config;
                match instruction {
                    Instruction::Run(command, flags) => {
                        let command = Command {
                            argv: command.argv(&config.shell),
                            env: args.clone().into_iter().chain(config.env.clone()).collect(),
                            cwd: Some(config.workdir.clone().unwrap_or_else(|| "/".to_owned())),
                            user: config.user.clone(),
                            ..Command::default()
                        };
                        let around = this.surroundings(plan, index, &stage, &flags)?;
                        this.run(&mut stage, &command, around)?;
                    }
                    Instruction::Copy(copy) => this.copy_or_add(plan, index, &mut stage, copy)?,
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

    /// Where an instruction of the `index`th stage reads. The earlier stages that it names have been built.
    fn place<'a>(&mut self, plan: &Plan<'a>, index: usize, from: Option<&String>) -> Result<Place<'a>> {
        let Some(name) = from else {
            return plan.context.map(Place::Context).ok_or_else(|| invalid!("the build has no context"));
        };
        let stage = match plan.file.stage(name, plan.file.stages.len()) {
            Some(earlier) if earlier < index => plan.done[&earlier].0.clone(),
            Some(_) => return Err(invalid!("the stage {name} must come before this one")),
            None => self.outside(name)?,
        };
        Ok(Place::Stage(stage.into()))
    }

    fn copy_or_add(
        &mut self,
        plan: &Plan<'_>,
        index: usize,
        stage: &mut Stage,
        mut copy: Copy,
    ) -> Result<()> {
        copy.destination = stage.locate(&copy.destination, "/");
        let (urls, paths): (Vec<_>, _) =
            copy.sources.iter().cloned().partition(|source| Copy::is_url(source));
        if !urls.is_empty() && copy.sources.len() + copy.inline.len() > 1 {
            copy.destination.push('/');
        }
        copy.sources = paths;
        urls.iter().try_for_each(|url| self.add_url(stage, url, &copy))?;
        if copy.sources.is_empty() && copy.inline.is_empty() {
            return Ok(());
        }
        let place = self.place(plan, index, copy.from.as_ref())?;
        self.copy(stage, place, copy)
    }

    fn surroundings<'a>(
        &mut self,
        plan: &Plan<'a>,
        index: usize,
        stage: &Stage,
        flags: &RunFlags,
    ) -> Result<Surroundings<'a>> {
        let mut mounts = Vec::new();
        for mut mount in flags.parsed_mounts() {
            mount.target = mount.target.map(|target| stage.locate(&target, "/"));
            let mut files = None;
            if let MountKind::Bind(origin) | MountKind::Cache { seed: Some(origin), .. } = &mount.kind {
                let place = self.place(plan, index, origin.from.as_ref())?;
                files = Some(
                    self.select(place, Copy { sources: vec![origin.source.clone()], ..Copy::default() })?,
                );
            }
            mounts.push(Planned { mount, files });
        }
        let mut proxies = plan.given.clone();
        proxies.retain(|name, _| is_proxy_argument(name));
        Ok(Surroundings { mounts, is_offline: flags.is_offline, proxies })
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
            _ if is_reserved(name) => self.built_in_template(name),
            _ if !is_own && self.templates.find(self.project, name).is_ok() => self.built_template(name),
            _ if is_built_in(name) => self.built_in_template(name),
            _ => self.image(name),
        }
    }
}
