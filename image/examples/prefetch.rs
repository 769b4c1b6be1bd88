//! Builds the demo's disk in the cache that its argument names. `make demo` runs this while Forkling itself compiles.

use forkling_image::{Error, Image, build};

fn main() -> Result<(), Error> {
    let cache = std::env::args_os().nth(1).expect("the one argument is the cache's folder");
    build(cache.as_ref(), Image::Demo, &|_| ()).map(drop)
}
