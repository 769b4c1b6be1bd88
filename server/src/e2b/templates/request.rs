//! The two requests that make up a build, in the engine's terms.

use std::path::PathBuf;

use forkling_engine::{Action, Base, BuildOptions, Login, Shape, Source, Step};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::http::{Problem, Result};

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct BuildRequest {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    min_free_disk_mb: Option<u64>,
    /// A sandbox may ask for any size, so these allow nothing more.
    #[serde(rename = "maxCpuCount")]
    _max_cpu_count: Value,
    #[serde(rename = "maxMemoryMB")]
    _max_memory_mb: Value,
    #[serde(rename = "teamID")]
    _team: Value,
}

impl BuildRequest {
    pub fn options(self) -> Result<BuildOptions> {
        let bytes = |mib: u64| mib.saturating_mul(1 << 20);
        let mut options = BuildOptions::default();
        options.name =
            self.name.or(self.alias).ok_or_else(|| Problem::invalid("the template has no name"))?;
        options.tags = self.tags.unwrap_or_default();
        options.id = Some(BuildOptions::new_id());
        options.cpus = self.cpu_count;
        options.memory_bytes = self.memory_mb.map(bytes);
        options.disk_bytes =
            self.min_free_disk_mb.map(|mib| bytes(mib).saturating_add(Shape::default().disk_bytes));
        options.shape(Shape::default())?;
        Ok(options)
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct BuildStart {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    steps: Vec<WrittenStep>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct Registry {
    r#type: String,
    username: Option<String>,
    password: Option<String>,
}

/// The SDKs also send what they needed for the upload.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct WrittenStep {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

impl WrittenStep {
    fn step(self, upload: &dyn Fn(&str) -> Result<PathBuf>) -> Result<Step> {
        let Self { r#type: kind, args, files_hash, force } = self;
        let optional = |index: usize| args.get(index).filter(|text| !text.is_empty()).cloned();
        let action = match (kind.to_uppercase().as_str(), &args[..]) {
            ("RUN", [command] | [command, _]) => Action::Run { command: command.clone(), user: optional(1) },
            ("COPY" | "ADD", [source, destination, ..]) => Action::Copy {
                archive: upload(&files_hash.unwrap_or_default())?,
                source: before_wildcards(source),
                destination: destination.clone(),
                owner: optional(2),
                mode: optional(3),
            },
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => {
                Action::Env(pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect())
            }
            ("WORKDIR", [folder]) => Action::Workdir(folder.clone()),
            ("USER", [user]) => Action::User(user.clone()),
            _ => return Err(Problem::unsupported(format!("a step {kind:?} with {} arguments", args.len()))),
        };
        Ok(Step { action, force: force.unwrap_or_default() })
    }
}

/// The SDKs expand a pattern themselves, and upload only what it matches. So a pattern stands for the folder
/// above its first wildcard, and the matches keep their paths from there.
fn before_wildcards(source: &str) -> String {
    let parts: Vec<_> = source.split('/').collect();
    match parts.iter().position(|part| has_wildcard(part)) {
        Some(0) => ".".to_owned(),
        Some(first) => parts[..first].join("/"),
        None => source.to_owned(),
    }
}

fn has_wildcard(name: &str) -> bool {
    let mut characters = name.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '*' | '?' => return true,
            '[' if characters.as_str().contains(']') => return true,
            '{' if characters.as_str().contains(',') => return true,
            _ => {}
        }
    }
    false
}

/// The SDKs wait for a port with `ss`, which few images have. The kernel's own tables say the same.
fn without_ss(check: String) -> String {
    let port =
        check.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#).and_then(|rest| rest.strip_suffix(r#")" ]"#));
    let port = port.or_else(|| check.strip_prefix("ss -tuln | grep :"));
    match port.and_then(|port| port.parse::<u16>().ok()) {
        Some(port) => format!("grep -qsE ':{port:04X} 0+:0000 (0A|07) ' /proc/net/tcp* /proc/net/udp*"),
        None => check,
    }
}

impl BuildStart {
    /// `upload` finds the archive with a hash.
    pub fn apply(self, options: &mut BuildOptions, upload: &dyn Fn(&str) -> Result<PathBuf>) -> Result<()> {
        let base = match (self.from_image, self.from_template) {
            (Some(image), None) => Base::Image(image),
            (None, Some(template)) => Base::Template(crate::e2b::describe::untagged(&template).to_owned()),
            _ => return Err(Problem::invalid("a build needs either fromImage or fromTemplate")),
        };
        if let Some(Registry { r#type: kind, username, password }) = self.from_image_registry {
            let other =
                format!("{kind:?} credentials; give the registry a user name and a token as its password");
            ensure!(kind == "registry", Problem::unsupported(other));
            let (Base::Image(image), Some(username), Some(password)) = (&base, username, password) else {
                return Err(Problem::invalid("a registry needs fromImage, a user name and a password"));
            };
            options.logins.insert(image.clone(), Login { username, password });
        }
        let steps = self.steps.into_iter().map(|step| step.step(upload)).collect::<Result<_>>()?;
        options.source = Some(Source::Steps { base, steps });
        options.no_cache = self.force.unwrap_or_default();
        options.start_command = self.start_cmd;
        options.ready_command = self.ready_cmd.map(without_ss);
        Ok(())
    }
}
