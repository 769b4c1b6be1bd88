//! What a build is asked to do, and what it says on the way. These are also the JSON of the API.

use std::collections::BTreeMap;
use std::path::PathBuf;

use forkling_sources::Digest;
use forkling_sources::dockerfile::{Dockerfile, Instruction};
use forkling_sources::registry::Credentials;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::util::random_uuid;
use crate::{DEFAULT_TAG, Error, Result, Shape, check_name, is_built_in, is_reserved, split_template};

/// Stages are built by recursion.
const MAX_STAGES: usize = 100;

/// The template to build.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BuildOptions {
    /// `NAME[:TAG]`.
    pub name: String,
    /// More tags. A build that is given none at all gets `default`.
    pub tags: Vec<String>,
    /// What to build it from.
    pub source: Option<Source>,
    /// Which image to take from an image file that has several.
    pub image_name: Option<String>,
    /// What is left out of the shape is the default, or the sandbox's.
    pub cpus: Option<u32>,
    /// The size of its memory.
    pub memory_bytes: Option<u64>,
    /// The size of its disk.
    pub disk_bytes: Option<u64>,
    /// A shell command that runs before the template is sealed. An empty one stands for none.
    pub start_command: Option<String>,
    /// Start the image's ENTRYPOINT and CMD, although no Dockerfile in this build sets them.
    pub start_image_command: bool,
    /// A shell command that is repeated until it succeeds. Then the template is sealed.
    pub ready_command: Option<String>,
    /// By default five minutes.
    pub ready_timeout_seconds: Option<u64>,
    /// Run every step, and replace what the cache has.
    pub no_cache: bool,
    /// By the reference of the image that each is for. They are never stored or logged.
    pub logins: BTreeMap<String, Login>,
    /// For `RUN --mount=type=secret`, by id. They are never stored or logged.
    pub secrets: BTreeMap<String, Secret>,
    /// Allow registries without TLS that are not on loopback.
    pub plain_http: bool,
    /// For a caller that must name the build before it starts: a result of [`BuildOptions::new_id`].
    #[serde(skip)]
    pub id: Option<String>,
}

/// What a template can be built from.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Source {
    /// A reference to an image in a registry.
    Image(String),
    /// An OCI layout, a `docker save` archive or a tar of a root file system.
    #[schema(value_type = String)]
    ImageFile(PathBuf),
    /// An image that `forkling_sources::Image::store` has put into a folder.
    StoredImage {
        /// That folder.
        #[schema(value_type = String)]
        folder: PathBuf,
        /// The image's digest.
        #[schema(value_type = String)]
        digest: Digest,
    },
    /// A Dockerfile.
    Dockerfile {
        /// Its contents.
        text: String,
        /// A tar of the files that COPY and ADD may take.
        #[schema(value_type = Option<String>)]
        context: Option<PathBuf>,
        /// The values of its ARGs.
        #[serde(default)]
        args: BTreeMap<String, String>,
        /// The stage to build; by default the last.
        target: Option<String>,
    },
    /// A checkpoint, or a running or paused sandbox, with its memory. It stays as it is.
    Sandbox(String),
    /// Steps as E2B's SDKs give them. They begin as the account `user`, which is made if it is missing.
    Steps {
        /// What the first step starts from.
        base: Base,
        /// The steps, in order.
        steps: Vec<Step>,
    },
}

/// What a list of steps starts from.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Base {
    /// A reference to an image in a registry.
    Image(String),
    /// A template or a checkpoint.
    Template(String),
}

/// One step of a build.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// Run it although it is cached.
    #[serde(default)]
    pub force: bool,
}

/// The types of [`Step`].
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Runs a shell command.
    Run {
        /// The command.
        command: String,
        /// Who runs it; by default the current user.
        user: Option<String>,
    },
    /// `source` is a path with wildcards in the tar `archive`.
    Copy {
        /// The tar.
        #[schema(value_type = String)]
        archive: PathBuf,
        /// What to take from it.
        source: String,
        /// Where that goes.
        destination: String,
        /// `USER` or `USER:GROUP`.
        owner: Option<String>,
        /// The permissions, as `chmod` takes them.
        mode: Option<String>,
    },
    /// `$NAME` in a value stands for that variable.
    /// For later steps, the start command and the ready check. Sandboxes' commands do not get these.
    Env(Vec<(String, String)>),
    /// Sets the working folder.
    Workdir(String),
    /// Sets the current user.
    User(String),
}

/// Credentials for a registry.
#[derive(Clone, Serialize, Deserialize, ToSchema, derive_more::Debug)]
#[debug("Login {{ .. }}")]
pub struct Login {
    /// The account's name.
    pub username: String,
    /// Its password or token.
    pub password: String,
}

/// A value that only single steps of a build see.
#[derive(Clone, Serialize, Deserialize, ToSchema, derive_more::Debug)]
#[debug("Secret(..)")]
pub struct Secret(pub String);

/// A line of a build's log. It may quote a guest or a registry: escape it before showing it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogLine {
    /// Counts the steps as they begin, from 0.
    pub step: usize,
    /// Whether a command in the guest wrote it.
    pub is_output: bool,
    /// The line, without its end.
    pub text: String,
}

/// Where a build's log goes.
pub(crate) type Log<'a> = &'a (dyn Fn(LogLine) + Sync);

impl BuildOptions {
    /// A random UUID.
    pub fn new_id() -> String {
        random_uuid()
    }

    /// The template's bare name, and all the tags that the build will get.
    pub fn name_and_tags(&self) -> Result<(&str, Vec<String>)> {
        let (name, tag) = split_template(&self.name)?;
        ensure!(
            !is_reserved(name) && name != "scratch",
            invalid!("the name {name} is Forkling's own; choose another")
        );
        let mut tags: Vec<_> = tag.map(str::to_owned).into_iter().chain(self.tags.clone()).collect();
        tags.extend(tags.is_empty().then(|| DEFAULT_TAG.to_owned()));
        tags.sort();
        tags.dedup();
        tags.iter().try_for_each(|tag| check_name(tag)).map(|()| (name, tags))
    }

    /// The shape asked for, with the rest from `default`.
    pub fn shape(&self, default: Shape) -> Result<Shape> {
        let shape = Shape {
            cpus: self.cpus.unwrap_or(default.cpus),
            memory_bytes: self.memory_bytes.unwrap_or(default.memory_bytes),
            disk_bytes: self.disk_bytes.unwrap_or(default.disk_bytes),
        };
        shape.validated()
    }

    /// Refuses what is wrong whatever the home holds.
    pub fn check(&self) -> Result<()> {
        self.name_and_tags()?;
        self.shape(Shape::default())?;
        match &self.source {
            None => Err(invalid!("the build has no source")),
            Some(Source::Dockerfile { text, target, .. }) => {
                parse_dockerfile(text, target.as_deref()).map(drop)
            }
            Some(_) => Ok(()),
        }
    }

    /// The files and folders on the daemon's machine that the build reads.
    pub fn paths(&self) -> Vec<&PathBuf> {
        match &self.source {
            Some(Source::ImageFile(path) | Source::StoredImage { folder: path, .. }) => vec![path],
            Some(Source::Dockerfile { context, .. }) => context.iter().collect(),
            Some(Source::Steps { steps, .. }) => {
                let actions = steps.iter().map(|step| &step.action);
                actions
                    .filter_map(
                        |action| if let Action::Copy { archive, .. } = action { Some(archive) } else { None },
                    )
                    .collect()
            }
            Some(Source::Image(_) | Source::Sandbox(_)) | None => Vec::new(),
        }
    }

    /// Adds what `docker login` saved for the registries that the source names.
    pub fn add_docker_logins(&mut self) -> Result<()> {
        let mut references = Vec::new();
        match &self.source {
            Some(Source::Image(reference) | Source::Steps { base: Base::Image(reference), .. }) => {
                references.push(reference.clone());
            }
            Some(Source::Dockerfile { text, args, .. }) => {
                let (file, _) = parse_dockerfile(text, None)?;
                let globals = file.global_args(args)?;
                for stage in &file.stages {
                    references.extend(file.base(stage, &globals));
                    for step in &stage.steps {
                        references.extend(file.expand(step, &globals).iter().flat_map(Instruction::reads));
                    }
                }
                references.retain(|name| {
                    !is_built_in(name) && name != "scratch" && file.stage(name, file.stages.len()).is_none()
                });
            }
            _ => {}
        }
        for reference in references {
            if let Some(Credentials { username, password }) = Credentials::from_docker_config(&reference)? {
                self.logins.entry(reference).or_insert(Login { username, password });
            }
        }
        Ok(())
    }
}

/// The file, and the index of the stage to build.
pub(super) fn parse_dockerfile(text: &str, target: Option<&str>) -> Result<(Dockerfile, usize)> {
    let file =
        Dockerfile::parse(text.as_bytes()).map_err(|error| Error::from(error).during("the Dockerfile"))?;
    let count = file.stages.len();
    ensure!(count <= MAX_STAGES, invalid!("a Dockerfile has at most {MAX_STAGES} stages, not {count}"));
    let find = |name| file.stage(name, count).ok_or_else(|| invalid!("the Dockerfile has no stage {name:?}"));
    let index = target.map_or(Ok(count - 1), find)?;
    Ok((file, index))
}
