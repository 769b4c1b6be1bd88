//! The devices, driven as a guest would drive them, through registers and queues in fake RAM.

mod block;
mod driver;
mod hostile;
mod machine;
mod net;
mod restore;
mod serial;
mod simple;
mod vsock;
mod vsock_driver;
