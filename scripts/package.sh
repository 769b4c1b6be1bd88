#!/bin/sh
# Packs a built program into a Debian package in FOLDER, and prints the package's path.
set -eu
umask 022

[ $# -eq 2 ] || {
    echo "usage: $0 PROGRAM FOLDER" >&2
    exit 1
}
program=$(realpath "$1")
folder=$(realpath "$2")
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
version=$("$program" --version | cut -d' ' -f2)

install -D --strip "$program" "$root/usr/bin/forkling"
install -D -m 644 -t "$root/lib/systemd/system" packaging/forkling.service
install -D -m 600 packaging/default "$root/etc/default/forkling"
install -D -m 644 -t "$root/usr/share/doc/forkling" README.md
install -D -m 644 -t "$root/usr/share/doc/forkling/docs" docs/*
install -m 644 LICENSE "$root/usr/share/doc/forkling/copyright"
for place in bash:bash-completion/completions/forkling zsh:zsh/vendor-completions/_forkling \
    fish:fish/vendor_completions.d/forkling.fish; do
    "$program" completions "${place%%:*}" >"$work/completions"
    install -D -m 644 "$work/completions" "$root/usr/share/${place#*:}"
done
install -D -t "$root/DEBIAN" packaging/postinst packaging/prerm
echo /etc/default/forkling >"$root/DEBIAN/conffiles"

# It insists on a source package's control file, even an empty one.
install -D /dev/null "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O root/usr/bin/forkling | sed 's/^shlibs:Depends=//')

# What `forkling setup` needs is only recommended: a machine can be given a filled cache instead.
cat >"$root/DEBIAN/control" <<END
Package: forkling
Version: $version
Architecture: amd64
Maintainer: The Forkling project
Section: admin
Priority: optional
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $libraries, adduser, ca-certificates, e2fsprogs
Recommends: bc, bison, bzip2, debian-archive-keyring, fakechroot, fakeroot, flex, gcc, libc6-dev, libelf-dev, linux-source, make, mmdebstrap, qemu-system-x86, uidmap, xz-utils
Description: snapshot-and-fork microVM engine
 Pauses a Linux sandbox, resumes it in milliseconds, and forks it copy-on-write.
END

package=$folder/forkling_${version}_amd64.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >&2
echo "$package"
