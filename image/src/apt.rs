//! Decides where Debian's packages come from.

use std::fs;

use forkling_guest_kernel::cache;

pub(crate) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The release whose kernels other distributions get. Their copies of Debian's keys may be too old for a newer one.
const DEFAULT_SUITE: &str = "bookworm";

const TARGET_FORMAT: &str = "$(ORIGIN)|$(CODENAME)|$(COMPONENT)|$(REPO_URI)|$(RELEASE)";

/// On Debian, the machine's own release.
pub(crate) fn own_suite() -> String {
    suite_in(&fs::read_to_string("/etc/os-release").unwrap_or_default()).to_owned()
}

fn suite_in(os_release: &str) -> &str {
    let field = |name| {
        os_release.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim_matches('"'))
    };
    field("VERSION_CODENAME=").filter(|_| field("ID=") == Some("debian")).unwrap_or(DEFAULT_SUITE)
}

/// Lines of a `sources.list` that serve a Debian release: the machine's own mirrors if apt has fetched their lists of it.
pub(crate) fn sources_of(suite: &str) -> Vec<String> {
    choose(suite, &output("apt-get", &["indextargets", "--format", TARGET_FORMAT, "Identifier: Packages"]))
}

/// Sources that Debian did not sign are left out, and so are backports and other releases.
fn choose(suite: &str, targets: &str) -> Vec<String> {
    let mut sources = Vec::new();
    let mut has_release = false;
    for target in targets.lines() {
        if let ["Debian", codename, "main", uri, release] = target.split('|').collect::<Vec<_>>()[..]
            && let Some(pocket @ ("" | "-updates" | "-security")) = codename.strip_prefix(suite)
            && (uri.starts_with("http") || uri.starts_with("mirror+"))
        {
            has_release |= pocket.is_empty();
            let line = format!("deb {uri} {release} main");
            if !sources.contains(&line) {
                sources.push(line);
            }
        }
    }
    if has_release { sources } else { public_sources(suite) }
}

pub(crate) fn public_sources(suite: &str) -> Vec<String> {
    [("debian", ""), ("debian", "-updates"), ("debian-security", "-security")]
        .map(|(archive, pocket)| format!("deb http://deb.debian.org/{archive} {suite}{pocket} main"))
        .to_vec()
}

/// The part of this machine's apt configuration that it needs to reach and accept a mirror.
pub(crate) fn network_settings() -> String {
    let keys = ["Acquire::http", "Acquire::https", "Acquire::Check-Valid-Until", "Acquire::Check-Date"];
    output("apt-config", &[&["dump", "--no-empty"], &keys[..]].concat())
}

/// What a query prints. Nothing, if it fails: the defaults may still work.
pub(crate) fn output(program: &str, arguments: &[&str]) -> String {
    let output = cache::command(program).args(arguments).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debian_uses_its_own_mirrors_and_no_one_elses() {
        let targets = "\
Debian|trixie|main|http://mirror.example/debian/|stable
Debian|trixie|main|http://mirror.example/debian/|stable
Debian|trixie|contrib|http://mirror.example/debian/|stable
Debian|trixie|main|cdrom://disc/|trixie
Debian|trixie-security|main|http://mirror.example/security/|trixie-security
Debian|sid|main|http://mirror.example/debian/|sid
Debian Backports|trixie-backports|main|http://mirror.example/debian/|trixie-backports
Vendor|trixie|main|https://vendor.example/|trixie";
        let expected = [
            "deb http://mirror.example/debian/ stable main",
            "deb http://mirror.example/security/ trixie-security main",
        ];
        assert_eq!(choose("trixie", targets), expected);
    }

    #[test]
    fn without_lists_of_the_release_the_public_mirror_serves() {
        for targets in [
            "",
            "Ubuntu|noble|main|http://a.example/|noble",
            "Debian|bookworm|main|http://a.example/|bookworm",
        ] {
            assert_eq!(choose("trixie", targets), public_sources("trixie"));
        }
    }

    #[test]
    fn only_debian_has_a_release_of_its_own() {
        assert_eq!(suite_in("ID=debian\nVERSION_CODENAME=trixie\n"), "trixie");
        assert_eq!(suite_in("ID=ubuntu\nVERSION_CODENAME=noble\n"), "bookworm");
    }
}
