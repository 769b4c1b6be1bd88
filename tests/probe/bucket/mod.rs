//! Daemons with separate homes on one real S3 server.

mod collection;
mod failures;
mod owners;
mod scale;
mod sharing;

use std::ops::Deref;
use std::sync::Arc;

use forkling_server::Client;

use crate::common::Forkling;
use crate::common::s3::{Line, S3};
use crate::twin::{MIB, Twin};

/// Dropping it kills the daemon and deletes its home.
struct Machine {
    forkling: Forkling,
    client: Client,
    line: Arc<Line>,
}

impl Deref for Machine {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Machine {
    fn on(s3: &S3, name: &str, options: &[&str]) -> Self {
        let mut forkling = Forkling::for_probes(name);
        let line = s3.connect(&mut forkling);
        Self { client: forkling.serve(options), forkling, line }
    }

    fn pair(s3: &S3, name: &str) -> [Self; 2] {
        ["a", "b"].map(|side| Self::on(s3, &format!("{name}-{side}"), &[]))
    }

    /// A paused sandbox with this many pages of noise.
    fn paused(&self, pages: u64) -> Twin {
        let mut twin = Twin::create(self, 128 * MIB);
        twin.write(self, 0, pages, 1);
        assert!(self.pause(&twin.id).unwrap().in_bucket);
        twin
    }
}
