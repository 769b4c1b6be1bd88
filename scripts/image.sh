#!/bin/sh
# Packs a built program into an OCI image archive in FOLDER, without a container engine, and prints the archive's path.
# The image has the kernel and the disks of each TEMPLATE, which `forkling setup --cache-only` must have built.
# With --emulated it also has QEMU, for nodes whose KVM cannot run Linux.
#
# The layers are Debian, each disk, and the program with its kernel. All but the last are kept in FOLDER/image-layers,
# so a new program takes seconds. Delete that folder to take in Debian's updates.
set -eu
umask 022

fail() {
    echo "image: $*" >&2
    exit 1
}

# Python and gRPC are for the device plugin, and e2fsprogs formats the disk that templates from images start with.
packages=ca-certificates,e2fsprogs,python3-minimal,python3-grpcio,tini
variant=
if [ "${1:-}" = --emulated ]; then
    packages=$packages,qemu-system-x86
    variant=-emulated
    shift
fi
[ $# -ge 3 ] || fail "usage: $0 [--emulated] PROGRAM FOLDER TEMPLATE..."
program=$(realpath "$1")
mkdir -p "$2/image-layers"
folder=$(realpath "$2")
shift 2
source=$(realpath "$(dirname "$0")/..")
cache=$(realpath "${FORKLING_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/forkling}")
version=$("$program" --version | cut -d' ' -f2)
tag=$version$variant
# The chart names the same account and folders.
account=7410
image_cache=usr/lib/forkling

kept=$folder/image-layers/kept$variant
work=$(mktemp -d "$folder/image-layers/work.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

# Writes layer.tar from the folder `root`, and removes that.
pack_root() {
    tar --create --file layer.tar --directory root --sort=name --mtime=@0 --numeric-owner --owner=0 --group=0 \
        --mode=u+w,go=rX usr
    rm -r root
}

pack_debian() {
    apt-config dump --no-empty Acquire::http Acquire::https Acquire::Check-Valid-Until Acquire::Check-Date >apt.conf
    # shellcheck disable=SC2016 # mmdebstrap's shell expands $1
    sh "$source/image/src/bootstrap.sh" --quiet --variant=essential --include="$packages" --aptopt=apt.conf \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' --skip=output/dev \
        --customize-hook="echo forkling:x:$account:$account::/var/lib/forkling:/usr/sbin/nologin >>\"\$1/etc/passwd\"" \
        --customize-hook="echo forkling:x:$account: >>\"\$1/etc/group\"" \
        --customize-hook="chroot \"\$1\" install -d -o $account -g $account /var/lib/forkling /$image_cache/images/empty" \
        --customize-hook='find "$1" -xdev -type f -perm /6000 -exec chmod ug-s {} +' \
        --customize-hook='rm -f "$1"/etc/apt/apt.conf.d/99mmdebstrap "$1"/etc/hostname "$1"/etc/resolv.conf' \
        trixie layer.tar \
        'deb http://deb.debian.org/debian trixie main' 'deb http://deb.debian.org/debian trixie-updates main' \
        'deb http://deb.debian.org/debian-security trixie-security main' >&2
}

# Prints the file that names the program's disk of a template. The cache may also have those of other versions,
# so the program is shown each alone, without the tools to build another.
pointer_of() {
    for pointer in "$cache/images/$1"/latest-*; do
        [ -f "$pointer" ] || continue
        rm -rf trial
        mkdir -p "trial/images/$1"
        raw=$(cat "$pointer")
        ln -s "$cache/kernel" trial
        ln -s "$pointer" "${pointer%/*}/$raw" "${pointer%/*}/${raw%.ext4}.layer" "trial/images/$1"
        if env -i PATH=/nonexistent HOME="$work" FORKLING_CACHE=trial "$program" setup --cache-only "$1" >/dev/null 2>&1; then
            echo "$pointer"
            return
        fi
    done
    fail "the cache lacks the kernel or the disk of $1; run: $program setup --cache-only $1"
}

pack_disk() {
    raw=$(cat "$1")
    shelf=root/$image_cache/images/$(basename "$(dirname "$1")")
    install -D -t "$shelf" -m 644 "$1" "$(dirname "$1")/${raw%.ext4}.layer"
    # Guests read the compressed copy. The daemon takes only the name and the length of this one.
    truncate --reference="$(dirname "$1")/$raw" "$shelf/$raw"
    pack_root
}

pack_program() {
    install -D --strip "$program" root/usr/bin/forkling
    install -D "$source/deploy/device_plugin.py" root/usr/bin/forkling-device-plugin
    install -D -m 644 "$source/packaging/copyright" root/usr/share/doc/forkling/copyright
    mkdir man
    FORKLING_CACHE=$cache "$program" package-files man "root/$image_cache"
    pack_root
}

# Usage: add_kept_layer INPUTS COMMAND... Each kept image's tag is a hash of the inputs of all its layers.
below=scratch
used=$below
add_kept_layer() {
    above=$(echo "$below $1" | sha256sum | cut -c 1-16)
    shift
    if ! umoci list --layout "$kept" | grep -qx "$above"; then
        "$@"
        umoci raw add-layer --image "$kept:$below" --tag "$above" --history.created_by="$1" layer.tar
    fi
    below=$above
    used="$used $above"
}

# Usage: keep_only LAYOUT TAGS
keep_only() {
    for other in $(umoci list --layout "$1"); do
        case " $2 " in *" $other "*) ;; *) umoci remove --image "$1:$other" ;; esac
    done
    umoci gc --layout "$1"
}

[ -d "$kept" ] || { umoci init --layout "$kept" && umoci new --image "$kept:$below"; }
add_kept_layer "$packages $(sed -n '/^pack_debian/,/^}/p' "$source/scripts/image.sh")" pack_debian
for template; do
    pointer=$(pointer_of "$template")
    add_kept_layer "${pointer##*/} $(cat "$pointer")" pack_disk "$pointer"
done
keep_only "$kept" "$used"

cp -a --link "$kept" image
pack_program
umoci raw add-layer --image "image:$below" --tag "$tag" --history.created_by=pack_program layer.tar
# A first process ignores a signal for which it has no handler yet. Under tini, SIGTERM also ends a daemon that is starting.
umoci config --image "image:$tag" --no-history --os=linux --architecture=amd64 \
    --config.user="$account:$account" --config.exposedports=7410/tcp \
    --config.entrypoint=tini --config.entrypoint=-- --config.entrypoint=forkling --config.cmd=--help \
    --config.env=PATH=/usr/sbin:/usr/bin \
    --config.env=FORKLING_HOME=/var/lib/forkling/home --config.env="FORKLING_CACHE=/$image_cache" \
    --config.label=org.opencontainers.image.title=Forkling --config.label="org.opencontainers.image.version=$version"
keep_only image "$tag"

archive=$folder/forkling-$tag.oci.tar
tar --create --file archive.tar --directory image --numeric-owner --owner=0 --group=0 oci-layout index.json blobs
mv archive.tar "$archive"
echo "$archive"
