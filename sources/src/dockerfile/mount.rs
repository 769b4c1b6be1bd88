//! The value of `RUN --mount`.

use std::collections::BTreeMap;

use serde::Serialize;

/// Something that one RUN sees, and that is not in the template.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mount {
    /// What it is.
    pub kind: MountKind,
    /// Where it appears, perhaps relative to the working folder. Only a secret may have none.
    pub target: Option<String>,
    /// Whether writes to it fail.
    pub read_only: bool,
    /// The user and group of a cache or a secret.
    pub owner: Option<(u32, u32)>,
    /// Their permissions.
    pub mode: Option<u32>,
}

/// The types of [`Mount`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum MountKind {
    /// Files of the context, a stage or an image. Writes to them are thrown away.
    Bind(Origin),
    /// A folder that is kept from build to build.
    Cache {
        /// Its name among all caches.
        id: String,
        /// What it holds at first.
        seed: Option<Origin>,
    },
    /// An empty folder in memory.
    Memory {
        /// How much it may hold.
        bytes: Option<u64>,
    },
    /// A value that the build was given.
    Secret {
        /// The name that it was given under.
        id: String,
        /// A variable that is to hold it.
        env: Option<String>,
        /// Whether the step fails without it.
        required: bool,
    },
}

/// Where a mount's files come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    /// A stage or an image, and else the context.
    pub from: Option<String>,
    /// The path there.
    pub source: String,
}

/// Options under their first names. Each is removed as it is read.
struct Options(BTreeMap<String, String>);

impl Options {
    fn parse(text: &str) -> Self {
        let option = |field: &str| {
            let (name, value) = field.split_once('=').unwrap_or((field, "true"));
            let name = match &*name.trim().to_lowercase() {
                "dst" | "destination" => "target".to_owned(),
                "src" => "source".to_owned(),
                "readonly" => "ro".to_owned(),
                "readwrite" => "rw".to_owned(),
                other => other.to_owned(),
            };
            (name, value.to_owned())
        };
        Self(text.split(',').filter(|field| !field.is_empty()).map(option).collect())
    }

    fn text(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).filter(|value| !value.is_empty())
    }

    fn parsed<T>(&mut self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        let parse =
            |value: String| parse(&value).ok_or_else(|| format!("--mount cannot have {name}={value}"));
        self.text(name).map(parse).transpose()
    }

    fn origin(&mut self) -> Origin {
        Origin { from: self.text("from"), source: self.text("source").unwrap_or_else(|| ".".to_owned()) }
    }
}

/// As Go reads one.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

fn size(text: &str) -> Option<u64> {
    let text = text.to_lowercase();
    let text = text.trim_end_matches('b').trim_end_matches('i');
    let number = text.trim_end_matches(['k', 'm', 'g']);
    let power = ["", "k", "m", "g"].iter().position(|unit| *unit == &text[number.len()..])?;
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

impl Mount {
    /// Gives nothing for an SSH agent that the step can do without, since a build has none.
    pub(super) fn parse(text: &str) -> Result<Option<Self>, String> {
        let mut options = Options::parse(text);
        let name = options.text("type").unwrap_or_else(|| "bind".to_owned()).to_lowercase();
        let mut target = options.text("target");
        let read_only = options.parsed("ro", boolean)?.or(options.parsed("rw", boolean)?.map(|rw| !rw));
        let (kind, usual_mode) = match &*name {
            "bind" => (MountKind::Bind(options.origin()), None),
            "tmpfs" => (MountKind::Memory { bytes: options.parsed("size", size)? }, None),
            "cache" => {
                options.parsed("sharing", |value| {
                    ["shared", "private", "locked"].contains(&value).then_some(())
                })?;
                let id = options.text("id").or(target.clone()).unwrap_or_default();
                (
                    MountKind::Cache { id, seed: Some(options.origin()).filter(|seed| seed.from.is_some()) },
                    Some(0o755),
                )
            }
            "secret" => {
                let file_name = || Some(target.as_ref()?.rsplit('/').next()?.to_owned());
                let id = options.text("id").or(options.text("source")).or_else(file_name);
                let id = id.ok_or("a secret's --mount needs an id or a target")?;
                let env = options.text("env");
                target = target.or(env.is_none().then(|| format!("/run/secrets/{id}")));
                let required = options.parsed("required", boolean)?.unwrap_or(false);
                (MountKind::Secret { id, env, required }, Some(0o400))
            }
            "ssh" if options.parsed("required", boolean)? != Some(true) => return Ok(None),
            "ssh" => return Err("a build has no SSH agent; pass a key with --mount=type=secret".into()),
            _ => return Err(format!("--mount has the types bind, cache, tmpfs, secret and ssh, not {name}")),
        };
        if target.is_none() && name != "secret" {
            return Err("--mount needs a target".into());
        }
        let (mut owner, mut mode) = (None, None);
        if usual_mode.is_some() {
            let mut id = |name| options.parsed(name, |id| id.parse().ok()).map(Option::unwrap_or_default);
            owner = Some((id("uid")?, id("gid")?));
            mode = options.parsed("mode", |mode| u32::from_str_radix(mode, 8).ok())?.or(usual_mode);
        }
        if let Some(unknown) = options.0.keys().next() {
            return Err(format!("--mount=type={name} has no option {unknown}"));
        }
        let read_only = read_only.unwrap_or(matches!(kind, MountKind::Bind(_) | MountKind::Secret { .. }));
        Ok(Some(Self { kind, target, read_only, owner, mode }))
    }

    /// The stage or image that it reads.
    pub fn from(&self) -> Option<&String> {
        match &self.kind {
            MountKind::Bind(origin) | MountKind::Cache { seed: Some(origin), .. } => origin.from.as_ref(),
            _ => None,
        }
    }
}
