//! Finds and starts the programs that a build needs.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::error::{Error, MissingTool};

/// Other variables, such as `MAKEFLAGS`, `ARCH` or `PYTHONPATH`, would change a result but not its key.
const INHERITED: [&str; 7] = ["HOME", "USER", "LOGNAME", "TMPDIR", "http_proxy", "https_proxy", "no_proxy"];

/// Which of these pairs of tool and package are absent. A tool is a program's name or an absolute path.
pub fn missing(tools: &[(&'static str, &'static str)]) -> Vec<MissingTool> {
    let path = search_path();
    let is_program = |file: &Path| {
        file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let is_present = |tool: &Path| {
        if tool.is_absolute() {
            tool.exists()
        } else {
            env::split_paths(&path).any(|folder| is_program(&folder.join(tool)))
        }
    };
    let absent = tools.iter().filter(|(tool, _)| !is_present(Path::new(tool)));
    absent.map(|&(tool, package)| MissingTool { tool, package }).collect()
}

/// Fails if anything is missing.
pub fn require(missing: Vec<MissingTool>) -> Result<(), Error> {
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingTools(missing)) }
}

/// Prepares to run `program` in the environment of a build.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", search_path()).env("LC_ALL", "C.UTF-8");
    command.envs(INHERITED.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command
}

/// Debian leaves `sbin`, and so mke2fs, out of an ordinary user's path.
fn search_path() -> OsString {
    let mut path =
        env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}
