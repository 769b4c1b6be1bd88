//! The serial port and virtio devices of a sandbox.
