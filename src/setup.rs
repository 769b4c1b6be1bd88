//! `setup`: builds and boots all that the default templates need.

use std::thread;

use anyhow::Result;
use forkling_engine::CreateOptions;
use forkling_image::Image;

use crate::arguments::SetupOptions;
use crate::prerequisites::{build_kernel, check_tools, ensure_disk, ensure_kernel, starting};
use crate::session::Session;

pub fn setup(session: &Session, options: &SetupOptions) -> Result<u8> {
    let templates = Image::ALL.map(Image::name);
    let source = options.kernel_source.as_deref();
    check_tools(&session.cache, source.is_none(), &templates, !options.cache_only)?;
    // The disks mostly wait for downloads, so they are built beside the kernel. If one fails, it is tried again below.
    for template in templates.into_iter().filter(|template| !session.cache.has_disk(template)) {
        let cache = session.cache.clone();
        thread::spawn(move || cache.build_disk(template, &|_| ()));
    }
    match source {
        Some(_) => build_kernel(&session.cache, source)?,
        None => ensure_kernel(&session.cache)?,
    }
    templates.iter().try_for_each(|template| ensure_disk(&session.cache, template))?;
    if !options.cache_only {
        let client = session.client()?;
        for template in templates {
            let mut options = CreateOptions::default();
            options.template = template.to_owned();
            let _spinner = starting(&client, template);
            client.prepare(&options)?;
        }
    }
    Ok(0)
}
