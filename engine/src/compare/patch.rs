//! Writes patches: the hunks of a text file, and a whole change in Git's format.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffTag};

/// After this, a patch is still right but no longer the shortest.
const PATCH_TIME: Duration = Duration::from_secs(2);
/// Each line takes memory to compare, so a file with more counts as binary.
const MAX_LINES: usize = 1 << 20;
const CONTEXT: usize = 3;
/// With more pairs of a removed and an added file, only those that are equal count as renamed.
const MAX_PAIRS: usize = 2500;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

pub(super) const LINK: u32 = 0o120_000;

/// A file or a link, as Git sees it.
pub(super) struct Blob {
    pub path: PathBuf,
    pub mode: u32,
    pub bytes: Vec<u8>,
}

pub(super) fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0') && text.matches('\n').count() <= MAX_LINES)
}

/// Only a line feed ends a line, as for `git apply` and `patch`.
pub(super) fn hunks(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let deadline = Some(Instant::now() + PATCH_TIME);
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    let range = |start: usize, len| match len {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{len}", start + 1),
    };
    let mut out = String::new();
    for hunk in similar::group_diff_ops(steps, CONTEXT) {
        let (mut lines, mut lens) = (String::new(), [0, 0]);
        for (tag, before, after) in hunk.iter().map(|step| step.as_tag_tuple()) {
            lens = [lens[0] + before.len(), lens[1] + after.len()];
            let sides = match tag {
                DiffTag::Equal => [(' ', &old[before]), (' ', &[])],
                _ => [('-', &old[before]), ('+', &new[after])],
            };
            for (mark, line) in
                sides.iter().flat_map(|(mark, lines)| lines.iter().map(move |line| (mark, line)))
            {
                let end = if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
                let _ = write!(lines, "{mark}{line}{end}");
            }
        }
        let [from, to] =
            [range(hunk[0].old_range().start, lens[0]), range(hunk[0].new_range().start, lens[1])];
        let _ = write!(out, "@@ -{from} +{to} @@\n{lines}");
    }
    out
}

/// `changes` has each path's blob before and after.
pub(super) fn git_patch(changes: Vec<[Option<Blob>; 2]>) -> String {
    let (mut pairs, mut removed, mut added) = (Vec::new(), Vec::new(), Vec::new());
    for change in changes {
        match change {
            [Some(old), None] => removed.push(old),
            [None, Some(new)] => added.push(new),
            // Git has no word for a change of type.
            [Some(old), Some(new)] if (old.mode == LINK) != (new.mode == LINK) => {
                pairs.extend([[Some(old), None], [None, Some(new)]]);
            }
            both => pairs.push(both),
        }
    }
    let sources = rename_sources(&removed, &added);
    let mut removed = Vec::from_iter(removed.into_iter().map(Some));
    let source = |place: Option<usize>| removed[place?].take();
    pairs.extend(sources.into_iter().map(source).zip(added).map(|(old, new)| [old, Some(new)]));
    pairs.extend(removed.into_iter().flatten().map(|old| [Some(old), None]));
    pairs.sort_by_cached_key(|[old, new]| new.as_ref().or(old.as_ref()).map(|blob| blob.path.clone()));
    pairs.iter().map(|[old, new]| section(old.as_ref(), new.as_ref())).collect()
}

/// For each added file, the place of the removed one that it was renamed from.
fn rename_sources(removed: &[Blob], added: &[Blob]) -> Vec<Option<usize>> {
    let mut equal = HashMap::<_, Vec<_>>::new();
    for (place, old) in removed.iter().enumerate().rev().filter(|(_, old)| !old.bytes.is_empty()) {
        equal.entry((old.mode == LINK, &old.bytes)).or_default().push(place);
    }
    let mut sources =
        Vec::from_iter(added.iter().map(|new| equal.get_mut(&(new.mode == LINK, &new.bytes))?.pop()));
    let mut left = Vec::from_iter(equal.into_values().flatten().filter(|place| removed[*place].mode != LINK));
    left.sort_unstable();
    if left.len() * sources.iter().filter(|source| source.is_none()).count() <= MAX_PAIRS {
        let mut left = Vec::from_iter(left.into_iter().map(|place| (place, Lines::of(&removed[place]))));
        for (source, new) in sources.iter_mut().zip(added) {
            if source.is_none() && new.mode != LINK && !left.is_empty() {
                let lines = Lines::of(new);
                let likeness = left.iter().enumerate().map(|(at, (_, old))| (old.percent_like(&lines), at));
                let best = likeness.filter(|(percent, _)| *percent >= 50).max();
                *source = best.map(|(_, at)| left.remove(at).0);
            }
        }
    }
    sources
}

/// How often each line occurs, and the length of all.
struct Lines<'a>(HashMap<&'a [u8], usize>, usize);

impl<'a> Lines<'a> {
    fn of(blob: &'a Blob) -> Self {
        let mut counts = HashMap::new();
        blob.bytes
            .split_inclusive(|byte| *byte == b'\n')
            .take(MAX_LINES)
            .for_each(|line| *counts.entry(line).or_default() += 1);
        Self(counts, blob.bytes.len())
    }

    fn percent_like(&self, other: &Self) -> usize {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        let shared = few.0.iter().map(|(line, count)| line.len() * count.min(many.0.get(line).unwrap_or(&0)));
        100 * shared.sum::<usize>() / self.1.max(other.1).max(1)
    }
}

fn quoted(prefix: &str, blob: &Blob) -> String {
    let name = blob.path.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    if name.iter().all(is_plain) {
        return format!("{prefix}{}", blob.path.display());
    }
    let shown = |byte: &u8| match is_plain(byte) || *byte == b' ' {
        true => char::from(*byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", String::from_iter(name.iter().map(shown)))
}

fn id(blob: Option<&Blob>) -> String {
    let hash =
        |blob: &Blob| Sha1::new_with_prefix(format!("blob {}\0", blob.bytes.len())).chain_update(&blob.bytes);
    blob.map_or_else(|| "0".repeat(40), |blob| hex::encode(hash(blob).finalize()))
}

fn section(old: Option<&Blob>, new: Option<&Blob>) -> String {
    let (Some(first), Some(second)) = (old.or(new), new.or(old)) else { return String::new() };
    let mut head = match (old, new) {
        (None, _) => format!("new file mode {:o}\n", second.mode),
        (_, None) => format!("deleted file mode {:o}\n", first.mode),
        _ if first.mode != second.mode => format!("old mode {:o}\nnew mode {:o}\n", first.mode, second.mode),
        _ => String::new(),
    };
    if first.path != second.path {
        let percent = Lines::of(first).percent_like(&Lines::of(second));
        let [from, to] = [first, second].map(|blob| quoted("", blob));
        let _ = write!(head, "similarity index {percent}%\nrename from {from}\nrename to {to}\n");
    }
    let [before, after] = [old, new].map(|blob| blob.map_or(&[][..], |blob| &blob.bytes));
    if old.is_none() || new.is_none() || before != after {
        let has_one_mode = old.map(|blob| blob.mode) == new.map(|blob| blob.mode);
        let mode = if has_one_mode { format!(" {:o}", first.mode) } else { String::new() };
        let _ = writeln!(head, "index {}..{}{mode}", id(old), id(new));
    }
    let name = |prefix, blob: Option<&Blob>| blob.map_or("/dev/null".into(), |blob| quoted(prefix, blob));
    let body = match as_text(before).zip(as_text(after)) {
        _ if before == after => String::new(),
        Some((before, after)) => {
            format!("--- {}\n+++ {}\n{}", name("a/", old), name("b/", new), hunks(before, after))
        }
        None => format!("GIT binary patch\n{}{}", literal(after), literal(before)),
    };
    match head.is_empty() {
        true => head,
        false => format!("diff --git {} {}\n{head}{body}", quoted("a/", first), quoted("b/", second)),
    }
}

/// Deflated, in lines of base 85 that each start with a letter for their length.
fn literal(bytes: &[u8]) -> String {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    let packed = encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes any write");
    let mut out = format!("literal {}\n", bytes.len());
    for line in packed.chunks(52) {
        out.push(BASE85[9 + line.len()].into());
        for group in line.chunks(4) {
            let value =
                u32::from_be_bytes(std::array::from_fn(|place| group.get(place).copied().unwrap_or(0)));
            out.extend(
                (0..5).rev().map(|power| char::from(BASE85[(value / 85_u32.pow(power) % 85) as usize])),
            );
        }
        out.push('\n');
    }
    out + "\n"
}
