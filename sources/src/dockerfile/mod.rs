//! Dockerfiles as stages and steps.
//!
//! Parsing leaves words as they were written, with quotes and variables, since their values depend on
//! the base image. [`Dockerfile::expand`] gives a step's final form when its turn comes.

mod mount;
mod parse;
mod types;
mod words;

pub use self::mount::{Mount, MountKind, Origin};
use self::types::at;
pub use self::types::{Command, Copy, Dockerfile, InlineFile, Instruction, RunFlags, Stage, Step};
use self::words::Expander;
pub use self::words::Variables;
use crate::error::Result;

/// The ARGs that Docker defines before the first FROM.
const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];

/// The ARGs that every RUN gets without a declaration, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// Whether a build's argument is one of the proxy settings that need no ARG.
pub fn is_proxy_argument(name: &str) -> bool {
    PROXIES.contains(&&*name.to_lowercase())
}

impl Instruction {
    /// The stages and images that it reads, once expanded.
    pub fn reads(&self) -> Vec<String> {
        match self {
            Self::Copy(copy) => copy.from.iter().cloned().collect(),
            Self::Run(_, flags) => flags.parsed_mounts().iter().filter_map(Mount::from).cloned().collect(),
            _ => Vec::new(),
        }
    }
}

impl Dockerfile {
    /// The values of the ARGs before the first FROM, and of Docker's own, such as `TARGETARCH`.
    /// `given` overrides their defaults.
    pub fn global_args(&self, given: &Variables) -> Result<Variables> {
        let mut values = Variables::new();
        for (name, value) in PLATFORM {
            values.extend(["BUILD", "TARGET"].map(|side| (format!("{side}{name}"), value.to_owned())));
        }
        for step in &self.args {
            let Instruction::Arg(args) = self.expand(step, &values)? else { continue };
            for (name, default) in args {
                let value = given.get(&name).cloned().or(default);
                values.extend(value.map(|value| (name, value)));
            }
        }
        Ok(values)
    }

    /// What a stage starts from, expanded. Fails if it asks for a platform other than linux/amd64.
    pub fn base(&self, stage: &Stage, global_args: &Variables) -> Result<String> {
        let expander = Expander { escape: self.escape, variables: global_args };
        let word = |word| expander.word(word).map_err(at(stage.line));
        let platform = stage.platform.as_deref().map(word).transpose()?.unwrap_or_default();
        let accepted = ["", "linux", "amd64", "linux/amd64", "linux/amd64/v1", "linux/x86_64"];
        if !accepted.contains(&platform.to_lowercase().as_str()) {
            return Err(at(stage.line)(format!("sandboxes are linux/amd64, not {platform}")));
        }
        match word(&stage.from)? {
            base if base.is_empty() => Err(at(stage.line)(format!("FROM {} comes out empty", stage.from))),
            base => Ok(base),
        }
    }

    /// The index of the stage with this name or number, among the first `before`.
    pub fn stage(&self, name: &str, before: usize) -> Option<usize> {
        let name = name.to_lowercase();
        let named = self.stages.iter().take(before).position(|stage| stage.name.as_ref() == Some(&name));
        named.or(name.parse().ok().filter(|&index| index < before.min(self.stages.len())))
    }

    /// The step's instruction without quotes and variables. Commands are left for the shell to expand.
    pub fn expand(&self, step: &Step, variables: &Variables) -> Result<Instruction> {
        expand(step.instruction.clone(), &Expander { escape: self.escape, variables }).map_err(at(step.line))
    }
}

fn expand(mut instruction: Instruction, expander: &Expander) -> Result<Instruction, String> {
    let words: Vec<&mut String> = match &mut instruction {
        Instruction::Copy(Copy {
            sources,
            inline,
            destination,
            from,
            chown,
            chmod,
            checksum,
            exclude,
            ..
        }) => {
            for file in inline.iter_mut().filter(|file| file.expand) {
                file.contents = expander.here_document(&file.contents)?;
                file.expand = false;
            }
            let flags = [from, chown, chmod, checksum].into_iter().flatten().chain(exclude);
            sources.iter_mut().chain([destination]).chain(flags).collect()
        }
        Instruction::Run(_, flags) => flags.mounts.iter_mut().collect(),
        Instruction::Env(pairs) => pairs.iter_mut().flat_map(|(name, value)| [name, value]).collect(),
        Instruction::Arg(pairs) => {
            pairs.iter_mut().flat_map(|(name, value)| value.iter_mut().chain([name])).collect()
        }
        Instruction::Workdir(word) | Instruction::User(word) => vec![word],
        _ => Vec::new(),
    };
    for word in words {
        *word = expander.word(word)?;
    }
    match &instruction {
        Instruction::Copy(copy) => copy.check(true)?,
        Instruction::Run(_, flags) => flags.check(true)?,
        Instruction::Env(pairs) => {
            if let Some((name, _)) = pairs.iter().find(|(name, _)| name.is_empty() || name.contains('=')) {
                return Err(format!("{name:?} cannot be a variable's name"));
            }
        }
        Instruction::Workdir(word) | Instruction::User(word) if word.is_empty() => {
            return Err("the argument comes out empty".into());
        }
        _ => {}
    }
    Ok(instruction)
}
