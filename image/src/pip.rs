//! What pip, in a disk that is being built, needs to reach the index that this machine uses.

use std::{env, fs};

use crate::apt::output;

const DEFAULT_INDEX: &str = "https://pypi.org/simple";
const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";

pub(crate) fn index_url() -> String {
    let configured = || output("python3", &["-m", "pip", "config", "get", "global.index-url"]);
    let url = env::var("PIP_INDEX_URL").unwrap_or_else(|_| configured());
    if url.trim().is_empty() { DEFAULT_INDEX.to_owned() } else { url }
}

/// The authorities that this machine trusts, as PEM.
pub(crate) fn certificates() -> String {
    let own = ["PIP_CERT", "SSL_CERT_FILE"].into_iter().filter_map(env::var_os);
    own.chain([SYSTEM_CERTIFICATES.into()]).filter_map(|path| fs::read_to_string(path).ok()).collect()
}
