//! A change of permissions, as `chmod` takes it.

use std::io;
use std::str::FromStr;

use crate::error::invalid;

const ALL: u32 = 0o7777;

/// Octal digits, or clauses such as `u+x,go=rX`. A clause that names nobody is for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chmod(Vec<Action>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Action {
    /// The bits that it may change.
    who: u32,
    operator: char,
    bits: u32,
    /// `X`: also execution, for folders and for what somebody may execute already.
    if_executable: bool,
    /// `u`, `g` or `o`: also the permissions that are this far up in the mode.
    copied: Option<u32>,
}

impl FromStr for Chmod {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let actions = match u32::from_str_radix(text, 8) {
            Ok(bits) if bits <= ALL && !text.starts_with('+') => {
                Some(vec![Action { who: ALL, operator: '=', bits, if_executable: false, copied: None }])
            }
            _ => text.split(',').map(clause).collect::<Option<Vec<_>>>().map(|clauses| clauses.concat()),
        };
        actions.map(Self).ok_or_else(|| invalid(format!("expected a mode such as 755 or u+x, not {text:?}")))
    }
}

fn clause(text: &str) -> Option<Vec<Action>> {
    let (names, rest) = text.split_at(text.find(['+', '-', '='])?);
    let bits_of = |name| [0o4700, 0o2070, 0o1007, ALL].get("ugoa".find(name)?);
    let who = names.chars().try_fold(0, |who, name| Some(who | bits_of(name)?))?;
    let who = if who == 0 { ALL } else { who };
    let mut actions: Vec<Action> = Vec::new();
    for letter in rest.chars() {
        if "+-=".contains(letter) {
            actions.push(Action { who, operator: letter, bits: 0, if_executable: false, copied: None });
            continue;
        }
        let action = actions.last_mut()?;
        match letter {
            'X' => action.if_executable = true,
            'u' | 'g' | 'o' => action.copied = Some([6, 3, 0]["ugo".find(letter)?]),
            _ => action.bits |= [0o444, 0o222, 0o111, 0o6000, 0o1000]["rwxst".find(letter)?],
        }
    }
    Some(actions)
}

impl Chmod {
    /// What becomes of `mode`.
    pub fn apply(&self, mode: u32, is_folder: bool) -> u32 {
        self.0.iter().fold(mode, |mode, Action { who, operator, bits, if_executable, copied }| {
            let execution = if *if_executable && (is_folder || mode & 0o111 != 0) { 0o111 } else { 0 };
            let bits = who & (bits | execution | copied.map_or(0, |shift| (mode >> shift & 7) * 0o111));
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !who | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn it_agrees_with_chmod() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in
            ["755", "0600", "4711", "+x", "a+x", "u=rwX,go=rX", "g=u", "o-r+w", "ug+s", "go=", "a-x,+X"]
        {
            for before in [0o644, 0o750, 0o4700] {
                fs::set_permissions(&file, Permissions::from_mode(before)).unwrap();
                let mut chmod = Command::new("sh");
                chmod.args(["-c", r#"umask 0; chmod -- "$0" "$1""#, text]).arg(file.path());
                assert!(chmod.status().unwrap().success());
                let after = fs::metadata(&file).unwrap().permissions().mode() & ALL;
                assert_eq!(
                    text.parse::<Chmod>().unwrap().apply(before, false),
                    after,
                    "{text} on {before:o}"
                );
            }
        }
        assert_eq!("a+X".parse::<Chmod>().unwrap().apply(0o600, true), 0o711);
    }

    #[test]
    fn what_chmod_refuses_is_refused() {
        for text in ["", "8", "17777", "x", "u", "z+x", "+q", "u+x,", "é+x"] {
            assert!(text.parse::<Chmod>().is_err(), "{text}");
        }
    }
}
