//! The KVM virtual machine monitor and its worker process.
