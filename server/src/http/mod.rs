//! What all routes share of HTTP: parsing requests, and answering with errors.

#[macro_use]
mod errors;
mod access;
mod connection;
mod credentials;
mod request;

pub(crate) use access::{Need, Needs, SCHEMES, operations};
pub(crate) use connection::{ConnectionPermit, into_async};
pub(crate) use credentials::{offered_key, offered_project};
pub(crate) use errors::{Answer, Problem, Refusal, Result, error_response, refuse_in_json};
pub(crate) use request::{header_text, parse, parse_any, query};
