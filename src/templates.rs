//! `template build`, `ls`, `tag` and `rm`.

use std::fs;
use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgGroup, Args, Subcommand};
use forkling_engine::sources::{Image, context};
use forkling_engine::{
    BuildOptions, DEFAULT_TAG, Error, ErrorKind, LogLine, PROBE_TEMPLATE, Secret, Shape, Source,
    TemplateInfo, format_size, is_built_in, is_reserved, parse_size,
};
use forkling_server::Client;

use crate::output::{print, print_json, printable, report, report_all, table};
use crate::session::Session;
use crate::{prerequisites, progress};

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Build a template from an image, a Dockerfile, a sandbox or a checkpoint, and print its name
    Build(Box<BuildArguments>),
    /// List templates
    Ls {
        /// Only those that were built here, with their commands
        #[arg(long)]
        json: bool,
    },
    /// Give a build more tags, and take them from the builds that had them
    Tag {
        #[arg(value_name = "NAME[:TAG]")]
        template: String,
        #[arg(required = true, value_name = "TAG")]
        tags: Vec<String>,
    },
    /// Delete templates, or single tags; their sandboxes are not affected
    Rm {
        #[arg(required = true, value_name = "NAME[:TAG]")]
        templates: Vec<String>,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true).multiple(true).args(["image", "file", "context", "from"]))]
pub struct BuildArguments {
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
    /// The folder that COPY and ADD read [default: the Dockerfile's]
    context: Option<PathBuf>,
    /// A Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// An image in a registry, an OCI layout, a `docker save` archive, or a tar of a root file system
    #[arg(long, value_name = "REF|PATH", conflicts_with_all = ["file", "context", "from", "build_arg", "target"])]
    image: Option<String>,
    /// Which image to take from a layout or an archive that has several
    #[arg(long, value_name = "NAME", requires = "image")]
    image_name: Option<String>,
    /// A checkpoint, or a running or paused sandbox, with its memory and processes; it stays as it is
    #[arg(long, value_name = "SB|CP", conflicts_with_all = ["file", "context", "build_arg", "target"])]
    from: Option<String>,
    /// A value for an ARG; without one, it is taken from the environment
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// A value for RUN --mount=type=secret, from a file or a variable [default: the variable ID]
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]", conflicts_with_all = ["image", "from"])]
    secret: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step, cached or not
    #[arg(long)]
    no_cache: bool,
    /// Start this shell command before sealing; '' starts none [default: the Dockerfile's own ENTRYPOINT and CMD]
    #[arg(long, value_name = "CMD")]
    start_cmd: Option<String>,
    /// Start the image's ENTRYPOINT and CMD
    #[arg(long, conflicts_with = "start_cmd")]
    start_image_cmd: bool,
    /// Seal once this shell command succeeds
    #[arg(long, value_name = "CMD")]
    ready_cmd: Option<String>,
    /// Fail if it has not succeeded by then [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ready_timeout: Option<std::time::Duration>,
    /// vCPUs, for the build and by default for its sandboxes [default: 1, or 2 on docker and desktop]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory, likewise [default: 512M, or 2G on those]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Disk, likewise [default: 10G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
    /// Allow a registry without TLS that is not on loopback
    #[arg(long)]
    plain_http: bool,
}

pub fn template(session: &Session, command: TemplateCommand) -> Result<u8> {
    match command {
        TemplateCommand::Build(arguments) => build(session, *arguments),
        TemplateCommand::Ls { json } => list(session, json),
        TemplateCommand::Tag { template, tags } => {
            client_for(session, &template)?.tag_template(&template, &tags)?;
            Ok(0)
        }
        TemplateCommand::Rm { templates } => {
            let client = client_for(session, &templates[0])?;
            let failures = templates.iter().filter_map(|template| client.remove_template(template).err());
            Ok(report_all(failures.map(anyhow::Error::from)))
        }
    }
}

/// In a home never used, a command on a user's template needs no daemon to fail.
pub fn client_for(session: &Session, template: &str) -> Result<Client> {
    ensure!(session.is_in_use(), Error::no_template(template));
    session.client()
}

/// The shape that the template's sandboxes have by default.
pub fn shape_of(session: &Session, template: &str) -> Result<Shape> {
    if is_reserved(template) || is_built_in(template) && !session.is_in_use() {
        return Ok(Shape::of_built_in(template));
    }
    match client_for(session, template)?.template(template) {
        Err(error) if error.kind() == ErrorKind::NotFound && is_built_in(template) => {
            Ok(Shape::of_built_in(template))
        }
        built => Ok(built?.shape),
    }
}

fn list(session: &Session, json: bool) -> Result<u8> {
    let built = session.list(Client::templates)?;
    if json {
        return print_json(&built);
    }
    let row = |name: &str, tags: &str, shape: Shape, built_at: &str| {
        let [memory, disk] = [shape.memory_bytes, shape.disk_bytes].map(format_size);
        [name, tags, &shape.cpus.to_string(), &memory, &disk, built_at].map(str::to_owned)
    };
    let mut rows = vec![["NAME", "TAGS", "CPUS", "MEMORY", "DISK", "BUILT"].map(str::to_owned)];
    let own =
        forkling_image::Image::LISTED.map(forkling_image::Image::name).into_iter().chain([PROBE_TEMPLATE]);
    let is_replaced = |name: &str| {
        built.iter().any(|it| it.name == name && it.tags.iter().any(|tag| tag.name == DEFAULT_TAG))
    };
    let own = own.filter(|name| !is_replaced(name));
    rows.extend(own.map(|name| row(name, DEFAULT_TAG, Shape::of_built_in(name), "built in")));
    rows.extend(built.iter().map(|TemplateInfo { name, tags, shape, built_at, .. }| {
        row(name, &Vec::from_iter(tags.iter().map(|tag| &*tag.name)).join(","), *shape, built_at)
    }));
    print(table(&rows)).map(|()| 0)
}

/// No reference starts with a dot or a slash, so such a word is a path even if nothing is there.
fn is_path(image: &str) -> bool {
    Path::new(image).join("oci-layout").exists()
        || image.starts_with(['.', '/'])
        || [".tar", ".tgz", ".tar.gz", ".tar.zst"].iter().any(|end| image.ends_with(end))
}

/// Reads the value of `--secret` as Docker does.
fn read_secret(flag: &str) -> Result<(String, Secret)> {
    let usage = || anyhow!("write --secret id=ID, with src=FILE or env=NAME after a comma");
    let fields =
        flag.split(',').map(|field| field.split_once('=')).collect::<Option<Vec<_>>>().ok_or_else(usage)?;
    ensure!(fields.iter().all(|(name, _)| ["id", "src", "source", "env", "type"].contains(name)), usage());
    let field = |wanted: &str| fields.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
    let id = field("id").ok_or_else(usage)?;
    let source = field("src").or(field("source"));
    let value = match (source, field("env")) {
        (Some(path), None) if field("type") != Some("env") => {
            fs::read_to_string(path).with_context(|| format!("cannot read {path}"))
        }
        (_, name) => {
            let name = name.or(source).unwrap_or(id);
            std::env::var(name)
                .ok()
                .with_context(|| format!("the variable {name} is not set, or is not UTF-8"))
        }
    };
    Ok((id.to_owned(), Secret(value.with_context(|| format!("the secret {id}"))?)))
}

/// A layout goes as a tar.
fn upload_image(client: &Client, path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(client.upload(fs::File::open(path)?)?);
    }
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    archive.append_dir_all(".", path)?;
    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(client.upload(file)?)
}

fn build(session: &Session, arguments: BuildArguments) -> Result<u8> {
    let BuildArguments { name, context, file, image, from, build_arg, target, .. } = arguments;
    let mut options = BuildOptions::default();
    options.name = name;
    options.secrets = arguments.secret.iter().map(|flag| read_secret(flag)).collect::<Result<_>>()?;
    options.no_cache = arguments.no_cache;
    options.plain_http = arguments.plain_http;
    options.cpus = arguments.cpus;
    options.memory_bytes = arguments.memory;
    options.disk_bytes = arguments.disk;
    options.start_command = arguments.start_cmd;
    options.start_image_command = arguments.start_image_cmd;
    options.ready_command = arguments.ready_cmd;
    options.ready_timeout_seconds = arguments.ready_timeout.map(|time| time.as_secs().max(1));

    let dockerfile = file.or_else(|| Some(context.as_ref()?.join("Dockerfile")));
    let value_of = |given: String| match given.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => std::env::var(&given).ok().map(|value| (given, value)),
    };
    options.source = match (image, from.clone(), &dockerfile) {
        (Some(image), ..) if is_path(&image) => Some(Source::ImageFile(image.into())),
        (Some(image), ..) => Some(Source::Image(image)),
        (_, Some(sandbox), _) => Some(Source::Sandbox(sandbox)),
        (.., Some(path)) => {
            let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            let args = build_arg.into_iter().filter_map(value_of).collect();
            Some(Source::Dockerfile { text, context: None, args, target })
        }
        _ => None,
    };
    options.check()?;
    let logins = options.add_docker_logins().context("using no saved login");
    logins.unwrap_or_else(|error| report(&error));
    let mut image = None;
    if let Some(Source::ImageFile(path)) = options.source.as_ref().filter(|_| session.shares_files()) {
        let disk_bytes = options.shape(Shape::default())?.disk_bytes;
        image = Some(Image::open(path, arguments.image_name.as_deref(), disk_bytes)?);
    }
    let client = match &from {
        Some(sandbox) => session.client_for(sandbox)?,
        None if session.is_remote() => session.client()?,
        None => prerequisites::ensure_kernel(&session.cache).and_then(|()| session.client())?,
    };

    // On the emulated host, the daemon sees little but the home.
    let incoming = if session.shares_files() { session.home.incoming() } else { std::env::temp_dir() };
    let cannot_write = || format!("cannot write in {}", incoming.display());
    let spinner = progress::spinner("handing the files to the daemon");
    let mut _folder = None;
    let mut _tar = None;
    fs::create_dir_all(&incoming).with_context(cannot_write)?;
    if let Some(image) = image {
        let made = _folder.insert(tempfile::tempdir_in(&incoming).with_context(cannot_write)?);
        let folder = made.path().to_owned();
        image.store(&folder)?;
        options.source = Some(Source::StoredImage { folder, digest: image.digest });
    } else if let Some(Source::ImageFile(path)) = &mut options.source {
        *path = upload_image(&client, path).with_context(|| format!("cannot upload {}", path.display()))?;
        options.image_name = arguments.image_name;
    } else if let Some((Source::Dockerfile { context: tar, .. }, path)) =
        options.source.as_mut().zip(dockerfile)
    {
        let beside = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = _tar.insert(tempfile::NamedTempFile::new_in(&incoming).with_context(cannot_write)?);
        *tar = Some(file.path().to_owned());
        let folder = context.as_deref().unwrap_or(beside);
        let mut out = BufWriter::new(file);
        let both = folder.canonicalize().ok().zip(incoming.canonicalize().ok());
        let holds_home = both.is_some_and(|(folder, incoming)| incoming.starts_with(folder));
        let advice = "put the Dockerfile and its files in a folder of their own";
        ensure!(
            !holds_home || !session.shares_files(),
            "the context {} holds Forkling's home; {advice}",
            folder.display()
        );
        context::pack(folder, Some(&path), &mut out)?;
        out.flush().with_context(cannot_write)?;
        if !session.shares_files() {
            *tar = Some(client.upload(out.get_ref().reopen()?)?);
        }
    }
    drop(spinner);

    let show = |LogLine { is_output, text, .. }| {
        let indent = if is_output { "  | " } else { "" };
        let _ = writeln!(std::io::stderr(), "{indent}{}", printable(&text.replace('\t', "    ")));
    };
    client.build_template(&options, show)?;
    print(options.name).map(|()| 0)
}
