#!/bin/sh
# Applies the patch on standard input in the working folder. It runs as root, since Git deletes files before it
# finds that it may not write them. Each file then gets the owner that it, or else its folder, had.

if ! command -v git >/dev/null; then
    echo 'this sandbox has no git; use write_file' >&2
    exit 127
fi
# Inside a repository, Git would pass over paths that do not start at its top, and say nothing.
GIT_CEILING_DIRECTORIES=$(dirname "$(pwd -P)")
export GIT_CEILING_DIRECTORIES
scratch=$(mktemp -d -p /run) || exit
trap 'rm -r "$scratch"' EXIT
cat >"$scratch/patch"

set -- --whitespace=nowarn "$scratch/patch"
# Recounting would run the files of a plain unified diff together.
git apply --check "$@" 2>/dev/null || set -- --recount "$@"

# shellcheck disable=SC2016 # The inner shell expands them.
git apply --numstat -z "$@" 2>/dev/null | cut -z -f3- | xargs -0 -r -n1 sh -c '
    new=$1 old=$1
    until [ -e "$old" ] || [ -L "$old" ]; do new=$old; old=$(dirname -- "$old"); done
    printf "%s\0%s\0" "$(stat -c %u:%g -- "$old")" "$new"' sh >"$scratch/owners"
git apply --verbose "$@" || exit
xargs -0 -r -n2 chown -hRf -- <"$scratch/owners" || true
