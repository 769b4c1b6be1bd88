#!/bin/sh
# Fills the folder $1 with apt's lists of Debian 13, and with the other arguments' packages and all that those need.
# No signature is checked here, since the guest that is served these files checks them.
set -eu
cd "$1"
shift

mkdir -p lists/partial pool/partial
printf 'deb [trusted=yes] http://deb.debian.org/%s main\n' 'debian trixie' 'debian trixie-updates' \
    'debian-security trixie-security' >sources.list
cat >apt.conf <<END
Dir::Etc { SourceList "$PWD/sources.list"; SourceParts "/dev/null"; PreferencesParts "/dev/null"; };
Dir::State { Lists "$PWD/lists"; Status "/dev/null"; Extended_States "$PWD/states"; };
Dir::Cache { Archives "$PWD/pool"; PkgCache ""; SrcPkgCache ""; };
Acquire::GzipIndexes false;
#clear Acquire::Languages;
Acquire::Languages "en";
Debug::NoLocking true;
#clear APT::Update;
END
apt-get --config-file "$PWD/apt.conf" -qq update
apt-get --config-file "$PWD/apt.conf" -qq install --download-only --no-install-recommends "$@"
cd pool
# A package's address has no epoch in it.
for file in *%3a*.deb; do mv "$file" "${file%%_*}_${file#*%3a}"; done
