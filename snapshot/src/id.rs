//! Names for layers and checkpoints, which no other process anywhere will choose.

use std::io::Read;
use std::str::FromStr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use derive_more::{Debug, Display};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

/// Up to 256 random bytes from the kernel.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short or interrupted.
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel has getrandom");
    bytes
}

macro_rules! id {
    ($name:ident, $doc:literal) => {
        #[doc = $doc]
        #[derive(
            Clone, Copy, Debug, Display, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
        )]
        #[display("{}", hex::encode(self.0))]
        #[debug("{self}")]
        pub struct $name(pub [u8; 16]);

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }
    };
}

id!(LayerId, "The unique name of a layer. As text it is 32 hexadecimal digits.");
id!(CheckpointId, "The unique name of a checkpoint. As text it is 32 hexadecimal digits.");

impl CheckpointId {
    pub(crate) fn new() -> Self {
        Self(random_bytes())
    }
}

impl LayerId {
    /// A process counts up from a random number, so that a list of its layers compresses well.
    pub(crate) fn new() -> Self {
        static FIRST: LazyLock<u128> = LazyLock::new(|| u128::from_be_bytes(random_bytes()));
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(FIRST.wrapping_add(MADE.fetch_add(1, Ordering::Relaxed).into()).to_be_bytes())
    }

    /// The ids' bytes as one zstd frame.
    pub fn pack(ids: &[Self]) -> Vec<u8> {
        let plain: Vec<u8> = ids.iter().flat_map(|id| id.0).collect();
        zstd::bulk::compress(&plain, 1).expect("the level is valid")
    }

    /// Reads what [`Self::pack`] wrote.
    pub fn unpack(packed: &[u8]) -> std::io::Result<Vec<Self>> {
        let mut plain = Vec::new();
        zstd::Decoder::with_buffer(packed)?.take(1 << 28).read_to_end(&mut plain)?;
        Ok(plain.as_chunks().0.iter().copied().map(Self).collect())
    }
}
