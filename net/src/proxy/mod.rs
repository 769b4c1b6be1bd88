//! The egress proxy, for connections that a name allows or that may carry a secret.
//!
//! It reads the TLS name or the `Host` header, and checks that the name is allowed and has that address. It ends TLS
//! only for hosts that a secret or a rule is for. All else passes through unchanged.

mod connection;
mod http;
mod mask;
mod passage;
mod sniff;

pub(crate) use connection::{Inspected, start};
