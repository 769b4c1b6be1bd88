//! Images, registries, Dockerfiles and contexts, as one program so that it is linked once.

mod contexts;
mod dockerfiles;
mod downloads;
mod images;
mod pulls;
mod support;

use std::fmt::Display;
use std::io::Read;

use forkling_sources::Image;

const LIMIT: u64 = 8 << 20;

fn tars(image: &Image) -> std::io::Result<Vec<Vec<u8>>> {
    let read = |layer: &forkling_sources::Layer| {
        let mut tar = Vec::new();
        layer.open(LIMIT).unwrap().read_to_end(&mut tar).map(|_| tar)
    };
    image.layers.iter().map(read).collect()
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl Display>, expected: &str) {
    let error = result.map(drop).err().unwrap_or_else(|| panic!("expected {expected:?}")).to_string();
    assert!(error.contains(expected), "expected {expected:?} in {error:?}");
}
