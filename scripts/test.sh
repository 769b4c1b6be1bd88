#!/bin/sh
# Runs the built tests of one tier, or with a second argument those that have it in their names.
#   main   all but those marked as slow
#   short  all, in their short forms
#   long   all, in their long forms, and those in modules named `long`
# An emulated host uses one processor, so the Linux tests run beside the others.
set -eu
cd "$(dirname "$0")/.."

only=${2:-}
case "${1:-}" in
main) filter=--skip=long:: FORKLING_TEST_SIZE=short FORKLING_TEST_MARKS='not slow' ;;
short) filter='--include-ignored --skip=long::' FORKLING_TEST_SIZE=short FORKLING_TEST_MARKS= ;;
long) filter=--include-ignored FORKLING_TEST_SIZE=long FORKLING_TEST_MARKS= ;;
*) echo "usage: $0 main|short|long [TEXT]" >&2 && exit 2 ;;
esac
export FORKLING_TEST_SIZE FORKLING_TEST_MARKS

run() {
    # shellcheck disable=SC2086 # one word for each flag
    cargo test --workspace --locked --no-fail-fast "$@" -- $filter ${only:+"$only"}
}

if [ -n "$only" ] && ! cargo test --workspace --locked --quiet --tests -- --list "$only" | grep ': test$'; then
    echo "No test has \"$only\" in its name." >&2
    exit 1
fi

others=$(cargo metadata --no-deps --format-version 1 | target/venv/bin/python -c '
import json, sys
targets = [target for package in json.load(sys.stdin)["packages"] for target in package["targets"]]
names = {target["name"] for target in targets if target["kind"] == ["test"]} - {"linux", "sdk"}
print(*(f"--test={name}" for name in names))')

target/debug/forkling setup --cache-only
# The lock is held until the templates have booted.
booting=target/booting.lock
log=target/linux-tests.log
exec 9>"$booting"
flock 9
{ scripts/boot-templates.sh 9>&- && exec 9>&- && run --test linux; } >"$log" 2>&1 &
linux=$!
exec 9>&-
trap 'kill "$linux" 2>/dev/null' INT TERM

status=0
# shellcheck disable=SC2086 # one word for each test program
run --lib --bins $others || status=$?
flock "$booting" true
run --test sdk || status=$?
run --doc || status=$?
wait "$linux" || status=$?
cat "$log"
if [ "$1" != long ]; then
    echo "\`make test-all\` also runs the tests marked as slow, and \`make test-long\` those counted as filtered out."
fi
exit "$status"
