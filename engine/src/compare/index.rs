//! Reads the paths that a Git index tracks. The file is a guest's, so it may be anything.

/// Times, device, inode, mode, owner and size.
const STAT_LEN: usize = 40;
const EXTENDED: u16 = 0x4000;
const LENGTH: u16 = 0x0fff;
const MAX_PATH: usize = 4096;
/// Version 4 shares the starts of paths, so a small file can name far more than it holds.
const MAX_TOTAL: usize = 256 << 20;

/// Gives nothing if it is not an index of version 2 to 4.
pub(super) fn tracked(index: &[u8]) -> Option<Vec<Vec<u8>>> {
    // Only the repository's configuration says whether ids are SHA-1 or SHA-256. The wrong guess does not parse.
    [20, 32].into_iter().find_map(|id_len| parse(index, id_len))
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let [byte] = take(bytes)?;
        value = value.checked_add(usize::from(byte & 0x7f))?;
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

fn parse(index: &[u8], id_len: usize) -> Option<Vec<Vec<u8>>> {
    let mut rest = index.strip_prefix(b"DIRC")?;
    let version = Some(u32::from_be_bytes(take(&mut rest)?)).filter(|version| (2..=4).contains(version))?;
    let (mut paths, mut path, mut total) = (Vec::new(), Vec::new(), 0);
    for _ in 0..u32::from_be_bytes(take(&mut rest)?) {
        let before = rest.len();
        rest.split_off(..STAT_LEN + id_len)?;
        let flags = u16::from_be_bytes(take(&mut rest)?);
        if flags & EXTENDED != 0 {
            take::<2>(&mut rest)?;
        }
        let shared = if version == 4 { path.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        path.truncate(shared);
        path.extend(rest.split_off(..rest.iter().position(|byte| *byte == 0)?)?);
        let padding = if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 };
        rest.split_off(..padding)?;
        total += path.len();
        if path.len().min(LENGTH.into()) != usize::from(flags & LENGTH)
            || path.len() > MAX_PATH
            || total > MAX_TOTAL
        {
            return None;
        }
        paths.push(path.clone());
    }
    Some(paths)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::tracked;

    const NAMES: [&str; 4] = ["a", "deep/er/x", "deep/er/y.txt", "é z"];

    fn index(format: &str, version: u8) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let script = format!(
            "git init -q --object-format={format}; mkdir -p deep/er; touch \"$@\"; git add a deep; git add -N .; \
             git update-index --index-version {version}"
        );
        let mut shell = Command::new("sh");
        assert!(
            shell.args(["-ec", &script, "sh"]).args(NAMES).current_dir(&folder).status().unwrap().success()
        );
        fs::read(folder.path().join(".git/index")).unwrap()
    }

    #[test]
    fn every_kind_of_index_that_git_writes_is_read() {
        for (format, version) in [("sha1", 3), ("sha1", 4), ("sha256", 3), ("sha256", 4)] {
            assert_eq!(
                tracked(&index(format, version)).unwrap(),
                NAMES.map(str::as_bytes),
                "{format} {version}"
            );
        }
    }

    #[test]
    fn a_damaged_index_is_refused_or_has_no_more_paths() {
        let sound = [index("sha1", 3), index("sha1", 4)];
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        proptest!(config, |(which in 0..2_usize, edits in prop::collection::vec((0..300_usize, any::<u8>()), 1..4))| {
            let mut bytes = sound[which].clone();
            edits.iter().for_each(|(place, byte)| bytes[*place] = *byte);
            prop_assert!(tracked(&bytes).is_none_or(|paths| paths.len() <= NAMES.len()));
        });
    }
}
