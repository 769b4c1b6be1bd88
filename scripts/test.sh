#!/bin/sh
# Runs every test. An emulated host uses one processor, so the Linux tests run beside the others.
set -eu
cd "$(dirname "$0")/.."

run() {
    cargo test --workspace --locked --no-fail-fast "$@"
}

others=$(cargo metadata --no-deps --format-version 1 | target/venv/bin/python -c '
import json, sys
targets = [target for package in json.load(sys.stdin)["packages"] for target in package["targets"]]
names = {target["name"] for target in targets if target["kind"] == ["test"]} - {"linux", "sdk"}
print(*(f"--test={name}" for name in names))')

log=target/linux-tests.log
cargo test --workspace --locked --test linux >"$log" 2>&1 &
linux=$!
trap 'kill "$linux" 2>/dev/null' INT TERM

status=0
# These take turns, so they go first, while the Linux tests fill the other processor.
run --test sdk || status=$?
# shellcheck disable=SC2086 # one word for each test program
run --lib --bins $others || status=$?
wait "$linux" || status=$?
cat "$log"
exit "$status"
