//! Finds the distribution's kernel source, and judges a source tree's version.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const OLDEST_VERSION: [u32; 2] = [6, 1];

/// The newest usable `linux-source-VERSION.tar.*` in `folder`.
pub(crate) fn newest_tarball(folder: &Path) -> Option<PathBuf> {
    let tarballs = fs::read_dir(folder).ok()?.filter_map(|entry| {
        let path = entry.ok()?.path();
        let (version, _) = path.file_name()?.to_str()?.strip_prefix("linux-source-")?.split_once(".tar.")?;
        let version: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        (version[..] >= OLDEST_VERSION[..] && path.is_file()).then_some((version, path))
    });
    tarballs.max().map(|(_, path)| path)
}

/// The program that tar needs for this file, and its package.
pub(crate) fn decompressor(tarball: &Path) -> Option<(&'static str, &'static str)> {
    match tarball.extension()?.to_str()? {
        "xz" => Some(("xz", "xz-utils")),
        "bz2" => Some(("bzip2", "bzip2")),
        "gz" | "tgz" => Some(("gzip", "gzip")),
        "zst" => Some(("zstd", "zstd")),
        _ => None,
    }
}

/// The version that an unpacked tree declares, or `None` if it is not Linux.
pub(crate) fn tree_version(tree: &Path) -> Option<[u32; 2]> {
    let makefile = fs::read_to_string(tree.join("Makefile")).ok()?;
    let value = |prefix| makefile.lines().find_map(|line| line.strip_prefix(prefix)?.parse().ok());
    Some([value("VERSION = ")?, value("PATCHLEVEL = ")?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_tarball_is_chosen_by_number_and_old_ones_are_ignored() {
        let folder = tempfile::tempdir().unwrap();
        let add = |name| fs::write(folder.path().join(name), "").unwrap();
        add("linux-source-5.15.0.tar.bz2");
        assert_eq!(newest_tarball(folder.path()), None);
        add("linux-source-6.8.0.tar.bz2");
        add("linux-source-6.12.tar.xz");
        add("linux-patch-6.13-rt.patch.xz");
        assert_eq!(newest_tarball(folder.path()), Some(folder.path().join("linux-source-6.12.tar.xz")));
    }
}
