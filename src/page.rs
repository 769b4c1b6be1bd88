//! `ui`: opens the daemon's web page.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::output::print;
use crate::session::Session;

pub fn open(session: &Session, only_print: bool) -> Result<u8> {
    let link = session.client()?.page_link()?;
    print(&link)?;
    let is_set = |name| env::var_os(name).filter(|value| !value.is_empty());
    let has_screen = is_set("DISPLAY").or_else(|| is_set("WAYLAND_DISPLAY")).is_some();
    let browser = is_set("BROWSER").or_else(|| has_screen.then(|| "xdg-open".into())).filter(|_| !only_print);
    let start = |browser| {
        let mut command = Command::new(browser);
        Ok(command.arg(redirect_to(session, &link)?).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?)
    };
    let outcome = match browser.map(start) {
        Some(Ok(_)) => "opening it in your browser".to_owned(),
        Some(Err::<_, anyhow::Error>(error)) => {
            format!("cannot start a browser ({error:#}); open it yourself")
        }
        None => "open it in a browser".to_owned(),
    };
    eprintln!("forkling: this link signs you in once, within five minutes; {outcome}");
    Ok(0)
}

/// Other users can read a browser's arguments, so the link goes into a file that they cannot.
fn redirect_to(session: &Session, link: &str) -> Result<PathBuf> {
    let path = session.cache.path().join("open-page.html");
    let link = link.replace('&', "&amp;").replace('"', "&quot;");
    let page = format!(
        "<!doctype html><meta http-equiv=\"refresh\" content=\"0;url={link}\"><title>Forkling</title>"
    );
    let _ = fs::create_dir_all(session.cache.path()).and_then(|()| fs::remove_file(&path));
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|mut file| file.write_all(page.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
