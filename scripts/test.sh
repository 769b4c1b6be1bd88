#!/bin/sh
# Runs every test. The emulated host uses one processor, so the Linux tests run beside the others.
set -eu
cd "$(dirname "$0")/.."

log=target/linux-tests.log
cargo test --workspace --locked --test linux >"$log" 2>&1 &
linux=$!
trap 'kill "$linux" 2>/dev/null' INT TERM

status=0
# `--test` takes patterns, and this one is every name but "linux".
cargo test --workspace --locked --no-fail-fast --lib --bins --test '[!l]*' || status=$?
wait "$linux" || status=$?
cat "$log"
exit "$status"
