#!/bin/sh
# Boots the templates that the tests share, in a home that they copy.
# The home is kept, and a template boots anew only when its kernel, disk or agent has changed.
set -eu
cd "$(dirname "$0")/.."

unset FORKLING_KERNEL FORKLING_STORE
export FORKLING_HOME="${CARGO_BUILD_BUILD_DIR:-$PWD/target}/tmp/booted"
forkling=target/debug/forkling
trap '$forkling stop' EXIT

$forkling setup
$forkling run -t base --cpus 2 --memory 5G -- true
$forkling gc
