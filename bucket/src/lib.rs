//! A blocking client for the few things that Forkling asks of S3. It knows nothing of what the objects mean.
//!
//! An [`Address`] names a bucket and a prefix, and takes the endpoint and the credentials from the usual `AWS_`
//! variables. A [`Bucket`] makes the requests, with retries and timeouts.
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
mod client;
mod error;
mod history;
mod requests;
mod store;

pub use address::Address;
pub use client::{Bucket, Listed, Version};
pub use error::{Error, Result};
