//! The emulated host's root file system: this program, the libraries it has loaded, and its job.
#![allow(unsafe_code)] // Asks the dynamic loader for its list.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::{fs, io};

use forkling_image::initramfs::Initramfs;

use crate::job::{JOB, Job, NAME_SERVER, PROGRAM};

const AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";

pub(crate) fn build(kernel: &Path, job: &Job) -> io::Result<Vec<u8>> {
    let mut archive = Initramfs::default();
    archive.add_modules_of(kernel)?;
    archive.add(PROGRAM, &fs::read(job.init.as_deref().unwrap_or("/proc/self/exe".as_ref()))?);
    archive.add(JOB, &serde_json::to_vec(job)?);
    for library in loaded_libraries() {
        archive.add(&library, &fs::read(&library)?);
    }
    // It tells the loader of libraries outside the standard folders.
    if let Ok(index) = fs::read("/etc/ld.so.cache") {
        archive.add("/etc/ld.so.cache", &index);
    }
    if job.egress {
        archive.add("/etc/hosts", &fs::read("/etc/hosts").unwrap_or_default());
        let authorities = std::env::var_os("SSL_CERT_FILE").unwrap_or_else(|| AUTHORITIES.into());
        archive.add(AUTHORITIES, &fs::read(authorities).unwrap_or_default());
        archive.add("/etc/nsswitch.conf", b"hosts: files dns\n");
        archive.add("/etc/resolv.conf", format!("nameserver {NAME_SERVER}\n").as_bytes());
    }
    Ok(archive.finish())
}

/// The loader and the libraries, under the names by which they were found.
fn loaded_libraries() -> Vec<String> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry with a terminated name, and `names` is the vector below.
        let (name, names) =
            unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *names.cast::<Vec<String>>()) };
        names.extend(name.to_str().ok().filter(|name| name.starts_with('/')).map(str::to_owned));
        0
    }
    let mut names = Vec::<String>::new();
    // SAFETY: the callback runs only during this call, while `names` is not otherwise used.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names
}
