#!/bin/sh
# Builds the guest kernel and the disks, and boots the default templates into target/booted, which the tests copy.
set -eu
cd "$(dirname "$0")/.."

unset FORKLING_KERNEL FORKLING_STORE
export FORKLING_HOME="$PWD/target/booting"
rm -rf "$FORKLING_HOME" target/booted

status=0
target/debug/forkling setup || status=$?
target/debug/forkling stop
[ "$status" -eq 0 ] || exit "$status"
mv "$FORKLING_HOME" target/booted
