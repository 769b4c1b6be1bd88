#!/bin/sh
# Fills the folder $1 with apt's lists of Debian 13, and with the other arguments' packages and all that those need.
# No signature is checked here, since the guest that is served these files checks them.
set -eu
common=$(cd "$(dirname "$0")/../common" && pwd)
cd "$1"
shift

printf 'deb [trusted=yes] http://deb.debian.org/%s main\n' 'debian trixie' 'debian trixie-updates' \
    'debian-security trixie-security' | "$common/private-apt.sh"
apt-get --config-file "$PWD/apt.conf" -qq install --download-only --no-install-recommends "$@"
cd pool
# A package's address has no epoch in it.
for file in *%3a*.deb; do [ ! -e "$file" ] || mv "$file" "${file%%_*}_${file#*%3a}"; done
