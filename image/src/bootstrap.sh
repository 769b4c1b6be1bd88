#!/bin/sh
# Runs mmdebstrap with these arguments, and with keys that are new enough for Debian 13.
set -eu

keyring=/usr/share/keyrings/debian-archive-keyring.gpg
if [ ! -e /usr/share/keyrings/debian-archive-trixie-automatic.gpg ]; then
    # Older keys vouch for Debian 12, which has the newer ones.
    keys=$(mktemp -d)
    trap 'rm -rf "$keys"' EXIT
    chmod 755 "$keys"
    mmdebstrap --variant=extract --keyring="$keyring" --aptopt=apt.conf --include=debian-archive-keyring \
        bookworm keys.tar 'deb http://deb.debian.org/debian bookworm main'
    tar --extract --file keys.tar --directory "$keys" ./usr/share/keyrings
    keyring=$keys$keyring
fi
mmdebstrap --keyring="$keyring" "$@"
