//! What the engine does to sandboxes by itself. With no guest running and no deadline set, all of it sleeps.

pub(crate) mod downtime;
mod monitor;
mod pressure;
mod recovery_points;
mod scheduler;
mod timeouts;

pub(crate) use scheduler::Scheduler;
