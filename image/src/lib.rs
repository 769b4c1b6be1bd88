//! Guest disks from Debian packages.
