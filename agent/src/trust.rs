//! Makes the guest's programs trust the daemon's egress proxy, which ends TLS to put secrets into requests.

use std::fs::{self, File};
use std::io::{self, Write};

use forkling_protocol::network::{AUTHORITIES, PROXY_AUTHORITY};
use parking_lot::Mutex;

/// The last one that was installed.
static INSTALLED: Mutex<String> = Mutex::new(String::new());

pub fn install(certificate: &str) -> io::Result<()> {
    let mut installed = INSTALLED.lock();
    if *installed == certificate {
        return Ok(());
    }
    for path in [AUTHORITIES, PROXY_AUTHORITY] {
        fs::create_dir_all(path.rsplit_once('/').map_or("/", |(folder, _)| folder))?;
    }
    fs::write(PROXY_AUTHORITY, certificate)?;
    let all = fs::read(AUTHORITIES).unwrap_or_default();
    if !String::from_utf8_lossy(&all).contains(certificate) {
        write!(File::options().append(true).create(true).open(AUTHORITIES)?, "\n{certificate}")?;
    }
    certificate.clone_into(&mut installed);
    Ok(())
}
