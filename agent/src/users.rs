//! Accounts from /etc/passwd and /etc/group, read directly because a static program has no NSS.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use forkling_protocol::FailureKind;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::answer::{Result, failure};

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub home: String,
    pub shell: String,
    pub credentials: Credentials,
}

impl User {
    /// Its uid and its first group's id.
    pub fn ids(&self) -> (u32, u32) {
        (self.credentials.uid.as_raw(), self.credentials.gid.as_raw())
    }
    /// The absolute path, without dots, for one that may start at the home folder or with `~`.
    pub fn locate(&self, path: &str) -> PathBuf {
        let path = Path::new(path);
        let mut located = PathBuf::from("/");
        for part in Path::new(&self.home).join(path.strip_prefix("~").unwrap_or(path)).components() {
            match part {
                Component::ParentDir => _ = located.pop(),
                Component::Normal(name) => located.push(name),
                _ => {}
            }
        }
        located
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Credentials {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
}

impl Credentials {
    /// Changes the calling thread alone, for good. It does not allocate.
    pub fn assume(&self) -> io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(self.gid, self.gid, self.gid)?;
        Ok(set_thread_res_uid(self.uid, self.uid, self.uid)?)
    }
}

/// Finds `NAME`, `UID`, or either with `:GROUP`. A number needs no account, and nor does root.
///
/// As in Docker, a user without an account is in group 0, and one who is given a group is in no other.
pub fn find(user: Option<&str>) -> Result<User> {
    resolve(user.unwrap_or("0"), &read("/etc/passwd"), &read("/etc/group"))
}

/// The ids for `COPY --chown`. Unlike a command's user, a number without an account is its own group, as in Docker.
pub fn find_owner(spec: &str) -> Result<(u32, u32)> {
    resolve_owner(spec, &read("/etc/passwd"), &read("/etc/group"))
}

fn resolve_owner(spec: &str, passwd: &str, group: &str) -> Result<(u32, u32)> {
    match id(spec) {
        Some(uid) if !records::<7>(passwd).any(|(other, _)| other == uid) => Ok((uid, uid)),
        _ => Ok(resolve(spec, passwd, group)?.ids()),
    }
}

/// Without a name, the image's user, else the account `user`, else root.
pub fn find_or_default(user: Option<&str>) -> Result<User> {
    match user.or(crate::defaults::get().user.as_deref()) {
        user @ Some(_) => find(user).map_err(|error| failure(FailureKind::UnknownUser, error.to_string())),
        None => find(Some("user")).or_else(|_| find(None)),
    }
}

/// The names of all users or of all groups, read once for any number of ids.
pub struct Names(Vec<(u32, String)>);

impl Names {
    pub fn of_users() -> Self {
        Self(records::<7>(&read("/etc/passwd")).map(|(uid, [name, ..])| (uid, name.to_owned())).collect())
    }

    pub fn of_groups() -> Self {
        Self(records::<4>(&read("/etc/group")).map(|(gid, [name, ..])| (gid, name.to_owned())).collect())
    }

    /// The number stands in for a name that is missing.
    pub fn get(&self, id: u32) -> String {
        self.0.iter().find(|(other, _)| *other == id).map_or_else(|| id.to_string(), |(_, name)| name.clone())
    }
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The well-formed lines of either file, each with its third field, the id.
fn records<const N: usize>(text: &str) -> impl Iterator<Item = (u32, [&str; N])> {
    text.lines().filter_map(|line| {
        let fields: [&str; N] = line.split(':').collect::<Vec<_>>().try_into().ok()?;
        Some((id(fields[2])?, fields))
    })
}

/// To the kernel the largest id means "no change", which would leave the process root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn resolve(spec: &str, passwd: &str, group: &str) -> Result<User> {
    let missing = |what, name| failure(FailureKind::Invalid, format!("the sandbox has no {what} {name:?}"));
    let (user, chosen_group) = spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
    let number = if user == "root" { Some(0) } else { id(user) };
    let account = records(passwd).find_map(|(uid, [name, _, _, gid, _, home, shell])| {
        (name == user || Some(uid) == number).then_some((name, uid, id(gid)?, home, shell))
    });
    let (name, uid, gid, home, shell) = match (account, number) {
        (Some(account), _) => account,
        (None, Some(0)) => ("root", 0, 0, "/root", ""),
        (None, Some(uid)) => (user, uid, 0, "", ""),
        (None, None) => return Err(missing("user", user)),
    };
    let find_group = |chosen| {
        let named = records(group).find_map(|(gid, [name, _, _, _])| (name == chosen).then_some(gid));
        named.or(id(chosen)).ok_or_else(|| missing("group", chosen))
    };
    let gid = chosen_group.map_or(Ok(gid), find_group)?;
    let others = records(group).filter_map(|(other, [_, _, _, members])| {
        (chosen_group.is_none() && other != gid && members.split(',').any(|member| member == name))
            .then_some(other)
    });
    let groups = [gid].into_iter().chain(others).map(Gid::from_raw).collect();
    Ok(User {
        name: name.to_owned(),
        home: if home.is_empty() { "/" } else { home }.to_owned(),
        shell: if shell.is_empty() { "/bin/sh" } else { shell }.to_owned(),
        credentials: Credentials { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "# note\nbroken:x:1\nann:x:1000:100:Ann:/home/ann:/bin/bash\n";
    const GROUP: &str = "users:x:100:ann\nsudo:x:27:bob,ann\nstaff:x:50:anna\n";

    #[test]
    fn an_account_is_found_by_name_or_number_with_its_groups() {
        let ann = resolve("ann", PASSWD, GROUP).unwrap();
        assert_eq!((&*ann.home, &*ann.shell), ("/home/ann", "/bin/bash"));
        assert_eq!(ann.credentials.groups, [100, 27].map(Gid::from_raw));
        assert_eq!(resolve("1000", PASSWD, GROUP).unwrap(), ann);
        assert_eq!(resolve("ann:staff", PASSWD, GROUP).unwrap().credentials.groups, [Gid::from_raw(50)]);
    }

    #[test]
    fn a_number_without_an_account_runs_in_group_0_and_owns_files_under_its_own() {
        let gid = |spec| resolve(spec, PASSWD, GROUP).unwrap().credentials.gid.as_raw();
        assert_eq!(["1001", "1001:7", "ann:staff"].map(gid), [0, 7, 50]);
        let owner = |spec| resolve_owner(spec, PASSWD, GROUP).unwrap();
        assert_eq!(["1001", "1001:7", "1000"].map(owner), [(1001, 1001), (1001, 7), (1000, 100)]);
    }

    #[test]
    fn root_and_numbers_need_no_account() {
        assert_eq!(resolve("root", "", "").unwrap().home, "/root");
        assert_eq!(resolve("4242", PASSWD, GROUP).unwrap().credentials.uid.as_raw(), 4242);
    }

    #[test]
    fn unknown_names_are_refused() {
        for spec in ["bob", "broken", "", "ann:nobody", "4294967295"] {
            assert!(resolve(spec, PASSWD, GROUP).unwrap_err().to_string().contains("has no"), "{spec}");
        }
    }
}
