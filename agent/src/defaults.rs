//! What the image says about its commands, kept on the disk so that it outlasts a boot.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use forkling_archive::copy;
use forkling_protocol::Defaults;
use parking_lot::Mutex;

const FOLDER: &str = "/etc/forkling";
const FILE: &str = "/etc/forkling/defaults.json";
/// An empty file, on a disk that does not descend from a default one.
const CUSTOM_DISK: &str = "/etc/forkling/custom-disk";
const PROFILE: &str = "/etc/profile.d/00-forkling-path.sh";

static CURRENT: LazyLock<Mutex<Arc<Defaults>>> = LazyLock::new(|| {
    let saved = fs::read(FILE).ok().and_then(|json| serde_json::from_slice(&json).ok());
    Mutex::new(Arc::new(saved.unwrap_or_default()))
});

pub fn get() -> Arc<Defaults> {
    CURRENT.lock().clone()
}

pub fn set(defaults: Defaults) -> io::Result<()> {
    let json = serde_json::to_vec(&defaults)?;
    fs::create_dir_all(FOLDER)?;
    copy::write_file(Path::new(FILE), Some(0o644), |file| file.write_all(&json))?;
    keep_path_at_login(&defaults)?;
    *CURRENT.lock() = Arc::new(defaults);
    Ok(())
}

/// E2B's SDKs run commands in a login shell, and /etc/profile would replace the image's `PATH`.
fn keep_path_at_login(defaults: &Defaults) -> io::Result<()> {
    let script = Path::new(PROFILE);
    match defaults.env.get("PATH") {
        Some(path) if script.parent().is_some_and(Path::is_dir) => {
            fs::write(script, format!("export PATH='{}'\n", path.replace('\'', r"'\''")))
        }
        None if script.exists() => fs::remove_file(script),
        _ => Ok(()),
    }
}

/// The image's working folder, unless it has been removed.
pub fn workdir() -> Option<String> {
    get().workdir.clone().filter(|folder| Path::new(folder).is_dir())
}

/// Notes that the disk's files are a user's image, whose commands get only the variables that it asks for.
pub fn mark_custom_disk() -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    fs::write(CUSTOM_DISK, "")
}

pub fn is_custom_disk() -> bool {
    Path::new(CUSTOM_DISK).exists()
}
