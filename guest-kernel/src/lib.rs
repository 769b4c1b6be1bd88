//! The guest kernel's cached build, and the probe guest.
