#!/bin/sh
# Makes the current folder an apt of its own, whose sources are on standard input, and fetches its lists.
# `apt-get --config-file "$PWD/apt.conf"` then uses it, and downloads into `pool`. The machine's own apt is left alone.
set -eu

mkdir -p lists/partial pool/partial
cat >sources.list
cat >apt.conf <<END
Dir::Etc { SourceList "$PWD/sources.list"; SourceParts "/dev/null"; PreferencesParts "/dev/null"; };
Dir::State { Lists "$PWD/lists"; Status "/dev/null"; Extended_States "$PWD/states"; };
Dir::Cache { Archives "$PWD/pool"; PkgCache ""; SrcPkgCache ""; };
Acquire::GzipIndexes false;
#clear Acquire::Languages;
Acquire::Languages "en";
APT::Sandbox::User "$(id -un)";
Debug::NoLocking true;
#clear APT::Update;
END
apt-get --config-file "$PWD/apt.conf" -qq update --error-on=any
