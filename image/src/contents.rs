//! What each default disk holds.

const SYSTEM: &str = "ca-certificates,mount,netbase,passwd,procps,python-is-python3,sudo,tzdata";
const TOOLS: &str = "curl,fuse3,gcc,git,jq,libc6-dev,libc6-i386,make,nodejs,npm,openssh-server,patch,\
    python3-pip,python3-venv,ripgrep,rsync,unzip,xz-utils";
/// TypeScript cells go through esbuild.
const INTERPRETER: &str = "esbuild,fonts-noto-cjk,g++,libgomp1,python3-dev";
const DOCKER: &str = "docker-buildx,docker-cli,docker-compose,docker.io,iproute2";
const DESKTOP: &str = "chromium,dbus-x11,fonts-liberation,fonts-noto-color-emoji,libgtk-3-bin,mousepad,net-tools,\
    novnc,scrot,thunar,websockify,x11-utils,x11-xserver-utils,x11vnc,xdg-utils,xdotool,xfce4-panel,xfce4-session,\
    xfce4-settings,xfce4-terminal,xfdesktop4,xfwm4,xvfb";

const COMMON: &str = include_str!("disks/common.sh");

/// A disk that Forkling can build from Debian packages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Image {
    /// Python, Node, a C compiler, everyday tools and the account `user`.
    Base,
    /// The same, with Python's libraries for analysis.
    CodeInterpreter,
    /// `Base` with a Docker engine.
    Docker,
    /// `Base` with a display, a desktop and Chromium.
    Desktop,
    /// Only Python and pandas, so that the first run is quick.
    Demo,
}

/// How a disk is made.
pub(crate) struct Contents {
    pub packages: String,
    /// Runs in the new root.
    pub script: String,
    /// For pip, or empty.
    pub requirements: &'static str,
    /// About how many lines the installation prints.
    pub lines: u32,
}

impl Image {
    /// The disks that users are offered.
    pub const LISTED: [Self; 4] = [Self::Base, Self::CodeInterpreter, Self::Docker, Self::Desktop];
    /// Those that E2B's SDKs start by default, and that `setup` builds unless told otherwise.
    pub const USUAL: [Self; 2] = [Self::Base, Self::CodeInterpreter];

    /// The name of the template made from it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Base => "base",
            Self::CodeInterpreter => "code-interpreter-v1",
            Self::Docker => "docker",
            Self::Desktop => "desktop",
            Self::Demo => "forkling-demo",
        }
    }

    /// The disk whose [`Self::name`] this is.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::LISTED.into_iter().chain([Self::Demo]).find(|image| image.name() == name)
    }

    pub(crate) fn contents(self) -> Contents {
        let (packages, script, lines): (&[_], _, _) = match self {
            Self::Base => (&[TOOLS], "", 3800),
            Self::CodeInterpreter => (&[TOOLS, INTERPRETER], include_str!("disks/interpreter.sh"), 4200),
            Self::Docker => (&[TOOLS, DOCKER], include_str!("disks/docker.sh"), 4000),
            Self::Desktop => (&[TOOLS, DESKTOP], include_str!("disks/desktop.sh"), 6000),
            Self::Demo => (&["python3-pandas"], "", 900),
        };
        Contents {
            packages: [&[SYSTEM], packages].concat().join(","),
            script: [COMMON, script].concat(),
            requirements: if self == Self::CodeInterpreter {
                include_str!("disks/requirements.txt")
            } else {
                ""
            },
            lines,
        }
    }
}
