#!/bin/sh
# Packs FORKLING_PROGRAM into an image, and runs pytest with these arguments in namespaces of its own.
set -eu
cd "$(dirname "$0")/../.."

program=$(realpath "${FORKLING_PROGRAM:-target/debug/forkling}")
image=$(scripts/image.sh --emulated "$program" target/cluster base)
exec tests/cluster/isolate.sh env FORKLING_PROGRAM="$program" FORKLING_IMAGE="$image" \
    target/venv/bin/python -m pytest -v tests/cluster "$@"
