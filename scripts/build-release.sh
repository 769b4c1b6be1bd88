#!/bin/sh
# Builds an earlier commit in FOLDER, with its own kernel and its `base` disk, for the tests of what it stored.
# FOLDER then holds `forkling` and `cache`, and a second run does nothing.
set -eu
[ $# -eq 2 ] || { echo "usage: $0 COMMIT FOLDER" >&2 && exit 2; }
commit=$1
mkdir -p "$2/source"
folder=$(cd "$2" && pwd)
[ ! -x "$folder/forkling" ] || exit 0

git -C "$(dirname "$0")/.." archive --output "$folder/source.tar" "$commit"
tar --extract --touch --file "$folder/source.tar" --directory "$folder/source"
cd "$folder/source"
CARGO_TARGET_DIR=$PWD/target CARGO_BUILD_BUILD_DIR=$PWD/target cargo build --locked

unset FORKLING_KERNEL FORKLING_STORE
export FORKLING_HOME="$folder/home" FORKLING_CACHE="$folder/cache"
target/debug/forkling run -t base -- true
target/debug/forkling stop
mv target/debug/forkling "$folder"
cd "$folder"
rm -rf home source source.tar
