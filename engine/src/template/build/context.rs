//! What every build needs of the engine.

use std::sync::Arc;

use super::host_task::HostTaskRunner;
use crate::Home;
use crate::replication::Lookup;
use crate::sandbox::Sandboxes;
use crate::template::Library;

pub(crate) struct BuildContext {
    pub home: Home,
    pub sandboxes: Arc<Sandboxes>,
    pub lookup: Lookup,
    pub library: Library,
    /// Without one, this process pulls images and builds disks itself.
    pub host_task_runner: Option<HostTaskRunner>,
}
