//! The commands and their flags. People script against these spellings.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use clap::{Args, Parser};
use forkling_engine::{Baseline, DEFAULT_TEMPLATE, Mount, parse_size};
use forkling_image::Image;
use forkling_server::LevelFilter;

use crate::annotations::AnnotationFlags;
use crate::compare::{DiffArguments, EachArguments};
use crate::config::STORE_VARIABLE;
use crate::duration::parse_ms;
use crate::guest::ExecOptions;
use crate::listing::ListArguments;
use crate::ssh::SshArguments;
use crate::team::{
    EventArguments, KeyCommand, ProjectCommand, SecretCommand, UsageArguments, VolumeCommand, WebhookCommand,
    parse_mount,
};
use crate::templates::TemplateCommand;
use crate::tree::TreeArguments;
use crate::variables::{Variables, parse_flag};

/// Pause a Linux sandbox, resume it in milliseconds, fork it copy-on-write.
///
/// SB is a sandbox's name, its id, or the start of its id, and CP a checkpoint's. Forkling's own failures exit with 125.
#[derive(Parser)]
#[command(version)]
pub enum Command {
    /// Try KVM, userfaultfd and the needed tools, and say what to fix
    Doctor(DoctorArguments),
    /// Build the kernel and the default templates now
    Setup(SetupOptions),
    /// Pause, resume and fork a sandbox that holds a dataframe, in a scratch home
    Demo {
        /// The table to load [default: this machine's list of installed packages]
        #[arg(value_name = "FILE.csv")]
        file: Option<PathBuf>,
    },
    /// Run one command in a throwaway sandbox
    #[command(mut_arg("detach", |argument| argument.hide(true)))]
    Run {
        #[command(flatten)]
        options: SandboxOptions,
        #[command(flatten)]
        exec: ExecOptions,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<String>,
    },
    /// Start a sandbox and print its id
    Create {
        #[command(flatten)]
        options: SandboxOptions,
        #[command(flatten)]
        variables: Variables,
        /// With the name, template and shape of an existing sandbox, that one's id is printed
        #[arg(long)]
        name: Option<String>,
    },
    /// Run a command in a sandbox
    Exec {
        #[command(flatten)]
        options: ExecOptions,
        #[arg(value_name = "SB")]
        sandbox: String,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<String>,
    },
    /// Run Python in a sandbox's lasting interpreter, and print its output and last value
    Eval {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// The code, or - to read it from standard input
        #[arg(allow_hyphen_values = true)]
        code: String,
    },
    /// Open a terminal in a sandbox
    Shell {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// Log in as this user [default: root]
        #[arg(short, long)]
        user: Option<String>,
    },
    /// Run ssh to a sandbox, or set it up for editors, rsync and Git
    Ssh(SshArguments),
    /// Copy a file or folder into or out of a sandbox; write the sandbox's side as SB:PATH
    Cp { source: OsString, destination: OsString },
    /// Carry connections from a port of this machine to a TCP port of a sandbox, until interrupted
    Forward {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// The sandbox's port, and here the same unless one is given; 0 takes any free one
        #[arg(value_name = "[LOCAL:]PORT", value_parser = crate::guest::parse_ports)]
        ports: [u16; 2],
        /// Listen on this address, and admit whoever reaches it [default: 127.0.0.1, for your user alone]
        #[arg(long, value_name = "IP")]
        listen: Option<IpAddr>,
    },
    /// List a sandbox's processes
    Ps(Query),
    /// Print the end of a sandbox's console, and the connections that it was denied
    Logs {
        #[arg(value_name = "SB")]
        sandbox: String,
    },
    /// Save sandboxes to disk and free their workers; returns once the state is durable
    Pause {
        #[arg(required = true, value_name = "SB")]
        sandboxes: Vec<String>,
    },
    /// Continue paused sandboxes, or take interrupted ones back to their last recovery point
    Resume {
        #[arg(required = true, value_name = "SB")]
        sandboxes: Vec<String>,
        /// Boot the newest disk instead, and keep the memory as a checkpoint
        #[arg(long)]
        reboot: bool,
    },
    /// Keep a sandbox's present state, and print the checkpoint's id
    Checkpoint(CheckpointArguments),
    /// Take a sandbox to a checkpoint; it keeps its id, tokens and ports, and all checkpoints stay
    Rollback {
        #[arg(value_name = "SB")]
        sandbox: String,
        #[arg(value_name = "CP")]
        checkpoint: String,
    },
    /// Show which sandboxes and checkpoints come from which
    Tree(TreeArguments),
    /// Show the files and processes that differ between two sandboxes or checkpoints
    Diff(DiffArguments),
    /// Try several commands, each in its own fork; exits with 1 if none succeeds
    Each(EachArguments),
    /// Change labels, a score, a sandbox's memory, disk or idle time, or the CPU budget that covers it
    Set(SetArguments),
    /// Show each sandbox's processor time, memory, stored bytes and budget
    Stats(Format),
    /// Serve the Model Context Protocol on standard input and output
    Mcp(McpArguments),
    /// Start copies of a sandbox or a checkpoint and print their ids, one a line
    Fork {
        #[arg(value_name = "SB|CP")]
        sandbox: String,
        /// How many copies
        #[arg(short = 'n', long, default_value_t = 1, value_name = "N")]
        count: usize,
        /// Boot the checkpoint's disk instead of going on with its memory
        #[arg(long)]
        reboot: bool,
        /// A label besides those that they inherit; may be repeated
        #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = parse_flag)]
        labels: Vec<(String, String)>,
    },
    /// List sandboxes
    Ls(ListArguments),
    /// Show all that is known of a sandbox
    Inspect(Query),
    /// End and delete sandboxes or checkpoints; without --tree, their forks are not affected
    Rm {
        #[arg(required = true, value_name = "SB|CP")]
        sandboxes: Vec<String>,
        /// Also delete all that descends from each, and print the ids
        #[arg(long)]
        tree: bool,
        /// With --tree, spare this one and the path that leads to it
        #[arg(long, value_name = "SB|CP", requires = "tree")]
        keep: Option<String>,
    },
    /// Write a sandbox's present state, or a checkpoint, to one file that needs nothing else
    Export {
        #[arg(value_name = "SB|CP")]
        source: String,
        /// The file to write, or - for standard output
        file: PathBuf,
    },
    /// Take in an export as a new paused sandbox or a new checkpoint, and print its id
    Import {
        /// The file to read, or - for standard input
        file: PathBuf,
        #[arg(long)]
        name: Option<String>,
        /// Let it have the volumes, folders and secrets that it names
        #[arg(long)]
        connect: bool,
    },
    /// Build, list, tag and remove templates
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Make, list, fill and remove folders that sandboxes share
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Store values that are put into a sandbox's HTTPS requests, and that it never sees
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Make, list and remove projects, and set their quotas
    #[command(subcommand)]
    Project(ProjectCommand),
    /// Make, list and revoke keys
    #[command(subcommand)]
    Key(KeyCommand),
    /// Show the processor time, memory and storage of each project
    Usage(UsageArguments),
    /// Show who did what, and why the daemon did what it did by itself
    Events(EventArguments),
    /// Have events posted to an address
    #[command(subcommand)]
    Webhook(WebhookCommand),
    /// Show what the store takes up, in all and for each thing in it
    Df(Format),
    /// Free now what nothing needs, and the build cache
    Gc(Format),
    /// Check everything that is stored against its checksums; exits with 125 on damage
    Verify(Format),
    /// Time resume, fork and pause, from the request to the guest's answer
    Bench(BenchArguments),
    /// Run the daemon in the foreground
    Serve(ServeArguments),
    /// Start the daemon unless it runs, and print its address; with --json, also its pid and your key
    Start(Format),
    /// Open the daemon's web page, and print the link to it
    Ui {
        /// Start no browser
        #[arg(long)]
        print: bool,
    },
    /// Print the lines that point the E2B SDKs here: eval "$(forkling env)"
    Env,
    /// Print the path of the certificate to trust for https://PORT-ID.localhost addresses
    Ca,
    /// Pause every sandbox and end the daemon
    Stop,
    /// Pause every sandbox, upload all to the store and end the daemon; after that the home can be deleted
    Drain,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages and the kernel for the Debian package
    #[command(hide = true)]
    PackageFiles { man_pages: PathBuf, library: PathBuf },
    /// Show the daemon's pid, host and address
    Status(Format),
}

#[derive(Args)]
pub struct Format {
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Query {
    #[arg(value_name = "SB")]
    pub sandbox: String,
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("changes").multiple(true))]
pub struct CheckpointArguments {
    #[arg(value_name = "SB")]
    pub sandbox: String,
    #[arg(long)]
    pub name: Option<String>,
    /// Return once the checkpoint is durable, rather than once it is sealed
    #[arg(long)]
    pub wait: bool,
    /// Remove it after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_ms)]
    pub expire: Option<u64>,
    #[command(flatten)]
    pub annotations: AnnotationFlags,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("changes").required(true).multiple(true))]
pub struct SetArguments {
    #[arg(value_name = "SB|CP")]
    pub sandbox: String,
    #[command(flatten)]
    pub annotations: AnnotationFlags,
    /// More memory, rounded up to 128M; its processes stay, and its connections end
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "changes")]
    pub memory: Option<u64>,
    /// A larger disk, likewise
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "changes")]
    pub disk: Option<u64>,
    /// Pause after this long without a request or work
    #[arg(long, value_name = "DURATION|off", value_parser = parse_ms_or_off, group = "changes")]
    pub idle: Option<u64>,
    /// The new total, of which what was spent stays spent
    #[arg(long, value_name = "DURATION|off", value_parser = parse_ms_or_off, group = "changes")]
    pub cpu_budget: Option<u64>,
}

#[derive(Args, Default)]
pub struct SandboxOptions {
    /// base, code-interpreter-v1, docker, desktop, probe, or NAME[:TAG] of one that was built
    #[arg(short, long, default_value = DEFAULT_TEMPLATE)]
    pub template: String,
    /// vCPUs, 1 to 32 [default: the template's, or 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Memory, 128M to 64G [default: the template's, or 512M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// Disk, 1G to 1T; only what is written takes room [default: the template's, or 10G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub disk: Option<u64>,
    /// Boot this vmlinux or bzImage instead of Forkling's kernel
    #[arg(long, value_name = "FILE", env = "FORKLING_KERNEL")]
    pub kernel: Option<PathBuf>,
    /// Of what the daemon's egress opens, allow only these domains, addresses and ranges, or `none`
    #[arg(long, value_name = "DESTINATION", value_delimiter = ',')]
    pub allow: Vec<String>,
    /// Log what it reaches and is denied, for `events --network`
    #[arg(long)]
    pub log_network: bool,
    /// Mount a volume, writable by default, or a folder that the daemon offers, read-only by default; may be repeated
    #[arg(long = "mount", value_name = "VOLUME|/FOLDER:/PATH[:ro|:rw]", value_parser = parse_mount)]
    pub mounts: Vec<Mount>,
    /// Let it use a secret, whose placeholder it gets in a variable of that name; may be repeated
    #[arg(long = "secret", value_name = "[VARIABLE=]NAME")]
    pub secrets: Vec<String>,
    /// A label, for `ls` and `usage`; may be repeated
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = parse_flag)]
    pub labels: Vec<(String, String)>,
    /// Pause after this long without a request or work; the next request wakes it
    #[arg(long, value_name = "DURATION", value_parser = parse_ms)]
    pub idle: Option<u64>,
    /// Pause it and all its forks once they have used this much processor time together
    #[arg(long, value_name = "DURATION", value_parser = parse_ms)]
    pub cpu_budget: Option<u64>,
}

fn parse_ms_or_off(text: &str) -> Result<u64, String> {
    if text.eq_ignore_ascii_case("off") { Ok(0) } else { parse_ms(text) }
}

#[derive(Args)]
pub struct McpArguments {
    /// The model reaches what was made under this name, also in earlier connections
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub scope: String,
    /// Let it use and remove this sandbox or checkpoint too; may be repeated
    #[arg(long, value_name = "SB|CP", value_delimiter = ',')]
    pub grant: Vec<String>,
    /// Let it use and remove every sandbox and checkpoint of the home
    #[arg(long, conflicts_with = "grant")]
    pub all: bool,
}

#[derive(Args)]
pub struct DoctorArguments {
    /// Also boot, pause, restart, resume and fork a busy guest, time it, and write a report for a bug
    #[arg(long)]
    pub full: bool,
    /// Where the report goes
    #[arg(long, value_name = "FILE", default_value = "forkling-doctor.txt", requires = "full")]
    pub report: PathBuf,
}

#[derive(Args, Default)]
pub struct SetupOptions {
    /// The templates to build [default: base and code-interpreter-v1]
    #[arg(value_name = "TEMPLATE", value_parser = Image::LISTED.map(Image::name))]
    pub templates: Vec<String>,
    /// Build the kernel from this tarball instead of the distribution's source package
    #[arg(long, value_name = "TARBALL")]
    pub kernel_source: Option<PathBuf>,
    /// Only fill the cache; start no daemon and boot no template
    #[arg(long)]
    pub cache_only: bool,
}

#[derive(Args)]
pub struct ServeArguments {
    /// The address to listen on; one beyond loopback needs --tls-cert or --behind-tls-proxy
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    pub listen: IpAddr,
    /// The port [default: the home's last one, or else any free one]
    #[arg(long)]
    pub port: Option<u16>,
    /// Serve TLS with this PEM certificate chain; other machines must then use it
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, because only a proxy that ends TLS can reach the port
    #[arg(long, conflicts_with = "tls_cert")]
    pub behind_tls_proxy: bool,
    /// Sandboxes' ports are reached as PORT-ID.DOMAIN [default: localhost and the daemon's port]
    #[arg(long)]
    pub domain: Option<String>,
    /// Log one JSON object a line
    #[arg(long)]
    pub log_json: bool,
    /// error, warn, info, or debug for every request too
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "FORKLING_LOG")]
    pub log_level: LevelFilter,
    /// Load all of a guest's memory before it starts, as happens without userfaultfd
    #[arg(long)]
    pub eager: bool,
    /// Start no guest while less memory than this is available [default: a twentieth of the host's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, env = "FORKLING_MEMORY_RESERVE")]
    pub memory_reserve: Option<u64>,
    /// The memory for kept workers and standbys, which make starts quick [default: an eighth of the host's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, env = "FORKLING_WARM_CACHE")]
    pub warm_cache: Option<u64>,
    /// Save a running sandbox's memory once it has been quiet for this long [default: 4s]
    #[arg(long, value_name = "DURATION|off", value_parser = parse_ms_or_off, env = "FORKLING_RECOVERY_DELAY")]
    pub recovery_delay: Option<u64>,
    /// Limit new guests to x86-64-v2 or x86-64-v3, with AES-NI and a few more, so that they resume on other processors.
    /// `x86-64-v3,-smap` leaves one of those out
    #[arg(long, value_name = "LEVEL", env = "FORKLING_CPU_BASELINE")]
    pub cpu_baseline: Option<Baseline>,
    /// Let sandboxes connect out: to public addresses, or to these domains (pypi.org, *.github.com), addresses and
    /// ranges, each with or without :PORT. `none` closes what the home's config.toml opens
    #[arg(long, value_name = "DESTINATION", value_delimiter = ',', env = "FORKLING_EGRESS")]
    #[arg(num_args = 0..=1, default_missing_value = "public")]
    pub egress: Vec<String>,
    /// Keep everything in this bucket too, and share it with other daemons; credentials are found as the AWS or Google
    /// tools find them
    #[arg(long, value_name = "s3://BUCKET[/PREFIX]|gs://…", env = STORE_VARIABLE)]
    pub store: Option<String>,
    /// With a store, the disk that local copies of its layers may take up [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, env = "FORKLING_CACHE_SIZE")]
    pub cache_size: Option<u64>,
    /// Take the operator's key from this file, in place of the home's
    #[arg(long, value_name = "FILE", env = "FORKLING_KEY_FILE")]
    pub key_file: Option<PathBuf>,
    /// Be one service with the daemons at these addresses, which share the store. A name stands for all its addresses
    #[arg(
        long,
        value_name = "HOST:PORT",
        value_delimiter = ',',
        env = "FORKLING_PEERS",
        requires = "fleet_secret_file"
    )]
    pub peers: Vec<String>,
    /// The secret that all daemons of the fleet have. It must never change: the bucket's secrets are encrypted with it
    #[arg(long, value_name = "FILE", env = "FORKLING_FLEET_SECRET_FILE")]
    pub fleet_secret_file: Option<PathBuf>,
    /// In a fleet, the folder for volumes, which every daemon has mounted
    #[arg(long, value_name = "FOLDER", env = "FORKLING_VOLUMES", requires = "fleet_secret_file")]
    pub volumes: Option<PathBuf>,
    /// In a fleet, how long a stop waits for the requests and streams that are under way
    #[arg(long, value_name = "DURATION", value_parser = parse_ms, env = "FORKLING_DRAIN_TIME", default_value = "60s")]
    pub drain_time: u64,
    /// Inside the emulated host, an address of the real machine
    #[arg(long, hide = true)]
    pub own_address: Vec<Ipv4Addr>,
    /// Inside the emulated host, the JSON of a folder that may be mounted
    #[arg(long, hide = true)]
    pub folder: Vec<String>,
    /// Inside the emulated host, an address that webhooks may reach
    #[arg(long, hide = true)]
    pub webhook_target: Vec<String>,
    /// Leave the terminal's session and close inherited descriptors
    #[arg(long, hide = true)]
    pub detached: bool,
    /// Die with the thread that started this process
    #[arg(long, hide = true)]
    pub tied: bool,
    #[arg(long, hide = true)]
    pub inside_emulated_host: bool,
}

#[derive(Args)]
pub struct BenchArguments {
    #[arg(long)]
    pub json: bool,
    /// Measure only these rows; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Compare with this Firecracker binary
    #[arg(long, value_name = "PATH")]
    pub firecracker: Option<PathBuf>,
    /// Samples for each row [default: 3 to 100, by row]
    #[arg(long, value_name = "N")]
    pub samples: Option<std::num::NonZero<usize>>,
    /// Fill this much of the probe's 512 MiB, 2M to 448M
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "256M")]
    pub filled: u64,
    /// Also draw the results into this SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// Keep both sides' booted Linux templates in this folder, for later runs to use
    #[arg(long, value_name = "FOLDER")]
    pub keep: Option<PathBuf>,
    /// On the emulated host, time Linux rows by the wall clock instead of counting instructions
    #[arg(long)]
    pub wall_clock: bool,
    /// The steps that the parent in linux-fork has behind it
    #[arg(long, value_name = "STEPS", default_value_t = 200)]
    pub history: u64,
    /// The paused sandboxes in the larger bucket of fleet-scale
    #[arg(long, value_name = "N", default_value = "100000")]
    pub paused: std::num::NonZero<usize>,
    /// The daemons of fleet-size
    #[arg(long, value_name = "N", default_value = "50")]
    pub daemons: std::num::NonZero<usize>,
    /// Put both sides' files in this folder [default: the cache, and RAM for Firecracker's Linux guests]
    #[arg(long, value_name = "FOLDER")]
    pub scratch: Option<PathBuf>,
    /// Measure resume-remote and the fleet- rows in new folders of this bucket, which are emptied afterwards [default: a MinIO on loopback]
    #[arg(long, value_name = "s3://BUCKET[/PREFIX]")]
    pub store: Option<forkling_engine::StoreAddress>,
    #[command(flatten, next_help_heading = "With a command")]
    pub sandbox: SandboxOptions,
    /// Time resume and fork up to this command's exit, instead of the usual rows
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<String>,
    #[arg(long, hide = true)]
    pub inside: Option<PathBuf>,
}
