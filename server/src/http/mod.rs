//! What all routes share of HTTP: parsing requests, and answering with errors.

pub mod connection;
pub mod parse;
pub mod problem;
pub mod refusal;
