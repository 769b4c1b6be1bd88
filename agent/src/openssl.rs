//! Puts in place the provider that keeps OpenSSL from drawing the same bytes in two forks.

use std::fs;

use crate::answer::{Context, Result};
use crate::boot::RUN;

const PROVIDER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/provider.so"));

/// The default disks' own configuration includes this one.
const CONFIGURATION: &str = include_str!("../openssl-provider/openssl.cnf");

pub fn install_provider() -> Result<()> {
    fs::write(format!("{RUN}/openssl-provider.so"), PROVIDER).context("cannot write OpenSSL's provider")?;
    fs::write(format!("{RUN}/openssl.cnf"), CONFIGURATION).context("cannot write OpenSSL's configuration")
}
