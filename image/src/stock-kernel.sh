#!/bin/sh
# Downloads the newest of Debian's kernels whose release matches PATTERN, and leaves it in the current folder as `vmlinuz`.
# The folder `modules` gets each MODULE that is not built in, and all that those need, numbered in the order of loading.
# It needs no root. It reads `sources.list` and `apt.conf`, and leaves the machine's own apt alone.
set -eu
[ $# -ge 1 ] || { echo "usage: $0 PATTERN [MODULE...]" >&2 && exit 2; }
pattern=$1
shift

mkdir -p apt/etc/apt/apt.conf.d apt/etc/apt/preferences.d apt/var/lib/apt/lists/partial apt/var/cache/apt tree modules
sed 's|^deb |&[arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] |' sources.list >apt/etc/apt/sources.list
: >apt/status
cat apt.conf - >apt/config <<END
Dir "$PWD/apt";
Dir::State::status "$PWD/apt/status";
Acquire::Languages "none";
APT::Sandbox::User "$(id -un)";
END
export APT_CONFIG="$PWD/apt/config"
apt-get update --error-on=any

release=$(apt-cache pkgnames linux-image- | sed 's/^linux-image-//' | grep -Ex "$pattern" | sort -V | tail -n 1)
[ -n "$release" ] || { echo "Debian's archive has no kernel that matches $pattern" >&2 && exit 1; }
echo "$release" >release
# Newer kernels come as several packages.
apt-cache pkgnames linux- | grep -Fx -e "linux-image-$release" -e "linux-binary-$release" -e "linux-modules-$release" |
    xargs apt-get download
for package in ./*.deb; do
    dpkg-deb --extract "$package" tree
done
find tree -name 'vmlinuz*' -type f -exec mv {} vmlinuz \;
find tree -name '*.ko*' -type f >files

number=10
take() {
    # A module's name has underscores where its file's may have dashes.
    name=$(echo "$1" | sed 's/[-_]/[-_]/g')
    if ! grep -q "/$name\.ko" files; then
        find tree -name modules.builtin -exec grep -q "/$name\.ko" {} + || { echo "$release lacks $1" >&2 && exit 1; }
        return
    fi
    set -- "$(grep -m 1 "/$name\.ko" files)"
    set -- "$1" "$(basename "$1" .xz)"
    [ ! -e "$2" ] || return 0
    xz --decompress --stdout --force "$1" >"$2"
    for needed in $(tr '\0' '\n' <"$2" | grep -a '^depends=' | cut -d= -f2 | tr , ' '); do
        take "$needed"
    done
    number=$((number + 1))
    cp "$2" "modules/$number-$2"
}
for module; do
    take "$module"
done
