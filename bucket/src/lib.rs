//! A blocking client for the few things that Forkling asks of S3 or Google Cloud Storage. It knows nothing of
//! what the objects mean.
//!
//! An [`Address`] names a bucket and a prefix, and finds the endpoint and the credentials as the cloud's own tools
//! do. A [`Bucket`] makes the requests, with retries and timeouts.
//!
//! # Example
//!
//! Update an object unless another writer has changed it first:
//!
//! ```no_run
//! use forkling_bucket::{Bucket, Error};
//!
//! let bucket = Bucket::new("s3://sandboxes/team".parse()?)?;
//! let version = bucket.put("owner", b"first".to_vec())?;
//! match bucket.swap("owner", Some(&version), b"second".to_vec()) {
//!     Ok(_) => println!("updated"),
//!     Err(Error::Changed(_)) => println!("it has changed, so read it again"),
//!     Err(error) => return Err(error),
//! }
//! # Ok::<(), Error>(())
//! ```
#![warn(missing_docs)]

mod address;
mod amazon;
mod client;
mod credentials;
mod endpoint;
mod error;
mod google;
mod history;
mod relay;
mod requests;
mod store;
mod transport;
mod variables;

pub use address::Address;
pub use client::{Bucket, Listed};
pub use error::{Error, Result};
pub use store::Version;
