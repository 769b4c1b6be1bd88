//! The file that a user can attach to a bug. It names the machine's kind, and not the machine, its user or its folders.

use std::fs;
use std::path::Path;

use forkling_engine::format_size;

use super::findings::Findings;
use crate::machine::{cpu_field, processors};
use crate::output::{printable, table};
use crate::session::Session;

/// Paths below these are the same on every machine.
const PUBLIC_FOLDERS: [&str; 5] = ["/dev/", "/proc/", "/sys/", "/etc/udev/", "/usr/"];
const HIDDEN: &str = "<hidden>";
const CONSOLE_LINES: usize = 60;

/// The settings of the host's kernel that change what Forkling does.
const SETTINGS: [&str; 9] = [
    "/sys/module/kvm_intel/parameters/ept",
    "/sys/module/kvm_intel/parameters/enable_apicv",
    "/sys/module/kvm_amd/parameters/npt",
    "/sys/module/kvm_amd/parameters/avic",
    "/sys/module/kvm/parameters/nx_huge_pages",
    "/sys/devices/system/clocksource/clocksource0/current_clocksource",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/kernel/mm/transparent_hugepage/shmem_enabled",
    "/proc/sys/vm/unprivileged_userfaultfd",
];

/// `console` is that of a guest which failed.
pub fn compose(session: &Session, findings: &Findings, console: Option<&str>) -> String {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or_default();
    let memory = rustix::system::sysinfo();
    let mut facts = vec![
        ["forkling".to_owned(), env!("CARGO_PKG_VERSION").to_owned()],
        ["system".to_owned(), system.trim_matches('"').to_owned()],
        ["kernel".to_owned(), rustix::system::uname().release().to_string_lossy().into_owned()],
        ["memory".to_owned(), format_size(memory.totalram * u64::from(memory.mem_unit))],
        ["processors".to_owned(), processors()],
    ];
    let fields = ["cpu family", "model", "stepping", "microcode", "flags", "bugs"];
    facts.extend(fields.map(|name| [name.to_owned(), cpu_field(name)]));
    let setting = |path: &str| Some(format!("{path}: {}\n", fs::read_to_string(path).ok()?.trim()));
    let settings = String::from_iter(SETTINGS.into_iter().filter_map(setting));

    let own = [session.home.path(), session.cache.path()].map(Path::to_owned);
    let folders = Vec::from_iter(own.into_iter().chain([std::env::temp_dir()]).chain(std::env::home_dir()));
    let findings =
        hide_places(&findings.to_string(), &Vec::from_iter(folders.iter().map(|path| path.as_path())));
    let mut report = format!("{}\n\n{settings}\n{findings}\n", table(&facts));
    if let Some(console) = console {
        let lines = Vec::from_iter(console.lines().map(printable));
        report += &format!(
            "\nThe guest's console:\n{}\n",
            lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n")
        );
    }
    report
}

/// Takes out every path and URL that is not public. `folders` go first, since their names may have spaces.
fn hide_places(text: &str, folders: &[&Path]) -> String {
    let is_telling = |folder: &&&Path| folder.as_os_str().len() > 1;
    let text = folders
        .iter()
        .filter(is_telling)
        .fold(text.to_owned(), |text, folder| text.replace(&*folder.to_string_lossy(), "/hidden"));
    let hide = |word: &str| {
        let start =
            word.trim_start_matches(|character: char| character != '/' && !character.is_alphanumeric());
        if word.contains('/') && !PUBLIC_FOLDERS.iter().any(|folder| start.starts_with(folder)) {
            HIDDEN.to_owned() + &word[word.trim_end().len()..]
        } else {
            word.to_owned()
        }
    };
    text.split_inclusive(char::is_whitespace).map(hide).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_paths_stay() {
        let text = "cannot open /home/first last/x: see (/srv/a) and http://key@mirror.example/debian\nor `/dev/kvm`";
        let hidden = hide_places(text, &["/home/first last".as_ref(), "/".as_ref()]);
        assert_eq!(hidden, "cannot open <hidden> see <hidden> and <hidden>\nor `/dev/kvm`");
    }
}
