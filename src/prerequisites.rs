//! Builds the kernel and the disks that a command finds missing, and checks for the tools.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use forkling_engine::{Cache, CreateOptions, PROBE_TEMPLATE};
use forkling_guest_kernel::MissingTool;
use forkling_guest_kernel::cache::{missing, require};
use forkling_image::StockKernel;
use forkling_server::{Client, Host, HostKind};

use crate::progress;

/// Builds whatever the cache lacks for these options.
pub fn ensure(cache: &Cache, options: &CreateOptions) -> Result<()> {
    if !forkling_engine::is_built_in(&options.template) {
        return ensure_kernel(cache);
    }
    let needs_kernel = options.kernel.is_none() && options.template != PROBE_TEMPLATE;
    check_tools(cache, needs_kernel, &[&options.template], true)?;
    with_disks(cache, &[&options.template], || if needs_kernel { ensure_kernel(cache) } else { Ok(()) })
}

/// The same with Debian's kernels, which need no build. Returns the one for guests.
pub fn ensure_with_stock_kernel(cache: &Cache, template: &str) -> Result<PathBuf> {
    check_tools(cache, false, &[template], true)?;
    let fetch = |kernel: StockKernel| {
        progress::during("downloading Debian's kernel", || kernel.fetch(cache.path(), &|_| ()))
    };
    with_disks(cache, &[template], || {
        if Host::choose()?.kind == HostKind::Emulated {
            fetch(StockKernel::Host)?;
        }
        Ok(fetch(StockKernel::Guest)?)
    })
}

/// Builds the missing disks while `kernel` runs, since they use one processor and partly wait for downloads.
pub fn with_disks<T>(cache: &Cache, templates: &[&str], kernel: impl FnOnce() -> Result<T>) -> Result<T> {
    let building =
        Vec::from_iter(templates.iter().filter(|template| !cache.has_disk(template)).map(|template| {
            let (cache, template) = (cache.clone(), (*template).to_owned());
            let (report, reports) = mpsc::channel();
            let what = format!("the disk of {template}, once; this takes a few minutes");
            let build =
                thread::spawn(move || cache.build_disk(&template, &|progress| _ = report.send(progress)));
            (what, reports, build, Instant::now())
        }));
    let kernel = kernel()?;
    for (what, reports, build, started) in building {
        if !build.is_finished() {
            progress::build(&what, started, |show| reports.iter().for_each(show));
        }
        build.join().expect("a build does not panic")?;
    }
    Ok(kernel)
}

/// Whether the cache has the kernel, once it has taken in the package's.
pub fn has_kernel(cache: &Cache) -> Result<bool> {
    cache.take_packaged_kernel()?;
    Ok(cache.kernel().is_some())
}

/// Names all that is missing at once, rather than one thing after each long build.
pub fn check_tools(cache: &Cache, kernel: bool, templates: &[&str], daemon: bool) -> Result<()> {
    let mut tools = Vec::new();
    if kernel && !has_kernel(cache)? {
        tools.extend(forkling_guest_kernel::missing_tools());
    }
    if templates.iter().any(|template| !cache.has_disk(template)) {
        tools.extend(forkling_image::missing_tools());
    }
    if daemon && Host::choose()?.kind == HostKind::Emulated {
        tools.extend(missing_qemu());
    }
    Ok(require(tools)?)
}

pub fn missing_qemu() -> Vec<MissingTool> {
    missing(&[(forkling_emulator::QEMU, "qemu-system-x86")])
}

pub fn require_qemu() -> Result<()> {
    Ok(require(missing_qemu())?)
}

pub fn ensure_kernel(cache: &Cache) -> Result<()> {
    if has_kernel(cache)? { Ok(()) } else { build_kernel(cache, None) }
}

pub fn build_kernel(cache: &Cache, source: Option<&Path>) -> Result<()> {
    let what = "the kernel, once; this takes about 10 minutes on 2 cores";
    Ok(progress::build(what, Instant::now(), |progress| cache.build_kernel(source, progress)).map(drop)?)
}

/// Has the daemon boot the template for these options, unless it has.
pub fn boot(client: &Client, options: &CreateOptions) -> Result<()> {
    let _spinner = starting(client, &options.template);
    Ok(client.prepare(options)?)
}

/// For a request that boots a template if it is the first for that shape, which only the daemon knows.
pub fn starting(client: &Client, template: &str) -> progress::Spinner {
    progress::spinner(starting_message(client.status().host, template))
}

fn starting_message(host: HostKind, template: &str) -> String {
    let slow = "; on the emulated host, the first start of a shape takes 1 to 3 minutes";
    format!("starting {template}{}", if host == HostKind::Emulated { slow } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_start_claims_no_boot_and_names_only_the_host_in_use() {
        assert_eq!(starting_message(HostKind::Native, "base"), "starting base");
        assert!(
            starting_message(HostKind::Emulated, "base").starts_with("starting base; on the emulated host")
        );
    }
}
