#!/bin/sh
# Runs the tests, or with an argument those that have it in their names.
# With FORKLING_TEST_SIZE=long they take their long forms, and those in modules named `long` run too.
# An emulated host uses one processor, so the Linux tests run beside the others.
set -eu
cd "$(dirname "$0")/.."

only=${1:-}
skip=--skip=long::
if [ "${FORKLING_TEST_SIZE:-short}" = long ]; then
    skip=
fi

run() {
    cargo test --workspace --locked --no-fail-fast "$@" -- ${skip:+"$skip"} ${only:+"$only"}
}

if [ -n "$only" ] && ! cargo test --workspace --locked --quiet --tests -- --list ${skip:+"$skip"} "$only" | grep ': test$'; then
    echo "No test has \"$only\" in its name." >&2
    exit 1
fi

others=$(cargo metadata --no-deps --format-version 1 | target/venv/bin/python -c '
import json, sys
targets = [target for package in json.load(sys.stdin)["packages"] for target in package["targets"]]
names = {target["name"] for target in targets if target["kind"] == ["test"]} - {"linux", "sdk"}
print(*(f"--test={name}" for name in names))')

log=target/linux-tests.log
cargo test --workspace --locked --test linux -- ${skip:+"$skip"} ${only:+"$only"} >"$log" 2>&1 &
linux=$!
trap 'kill "$linux" 2>/dev/null' INT TERM

status=0
# These take turns, so they go first, while the Linux tests fill the other processor.
run --test sdk || status=$?
# shellcheck disable=SC2086 # one word for each test program
run --lib --bins $others || status=$?
run --doc || status=$?
wait "$linux" || status=$?
cat "$log"
if [ -n "$skip" ]; then
    echo "These were the short forms. \`make test-long\` runs the long ones, and the tests counted as filtered out."
fi
exit "$status"
