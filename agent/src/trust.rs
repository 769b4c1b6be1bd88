//! Makes the guest's programs trust the daemon's egress proxy, which ends TLS to put secrets into requests.

use std::fs::{self, File};
use std::io::{self, Write};

use forkling_protocol::network::{AUTHORITIES, PROXY_AUTHORITY};
use parking_lot::Mutex;

/// Where Fedora, SUSE and Alpine keep theirs. Commands are pointed at [`AUTHORITIES`], so that must have them too.
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];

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
    if !fs::exists(AUTHORITIES)? {
        fs::write(
            AUTHORITIES,
            OTHER_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default(),
        )?;
    }
    let all = fs::read(AUTHORITIES)?;
    if !String::from_utf8_lossy(&all).contains(certificate) {
        write!(File::options().append(true).create(true).open(AUTHORITIES)?, "\n{certificate}")?;
    }
    certificate.clone_into(&mut installed);
    Ok(())
}
