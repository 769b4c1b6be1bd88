#!/bin/sh
# Packs a built program and its kernel into a Debian package in FOLDER, and prints the package's path.
# The maintainer's address is DEBEMAIL, or else that of the last commit.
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
docs=$root/usr/share/doc/forkling
# The commit's time makes each package an upgrade of those before it.
time=$(git log -1 --format=%ct 2>/dev/null || date +%s)
version=$("$program" --version | cut -d' ' -f2)+$(date --utc --date="@$time" +%Y%m%d%H%M)
maintainer="The Forkling project <${DEBEMAIL:-$(git log -1 --format=%ae 2>/dev/null || echo "$(id -un)@$(uname -n)")}>"

install -D --strip "$program" "$root/usr/bin/forkling"
install -D -m 644 -t "$root/usr/lib/systemd/system" packaging/*.service
install -D -m 644 -t "$root/usr/lib/udev/rules.d" packaging/*.rules
install -D -m 600 packaging/default "$root/etc/default/forkling"
install -D -m 644 packaging/lintian-overrides "$root/usr/share/lintian/overrides/forkling"
install -D -m 644 -t "$docs" README.md CHANGELOG.md packaging/copyright
install -D -m 644 -t "$docs/docs" docs/*
cat >"$docs/changelog" <<END
forkling ($version) unstable; urgency=medium

  * CHANGELOG.md lists what has changed, and how to upgrade.

 -- $maintainer  $(date --utc --date="@$time" --rfc-email)
END
mkdir -p "$root/usr/share/man/man1" "$root/usr/lib/forkling"
"$program" package-files "$root/usr/share/man/man1" "$root/usr/lib/forkling"
gzip -9n "$docs/changelog" "$root"/usr/share/man/man1/*
for place in bash:bash-completion/completions/forkling zsh:zsh/vendor-completions/_forkling \
    fish:fish/vendor_completions.d/forkling.fish; do
    "$program" completions "${place%%:*}" >"$work/completions"
    install -D -m 644 "$work/completions" "$root/usr/share/${place#*:}"
done
install -D -t "$root/DEBIAN" packaging/postinst packaging/prerm packaging/postrm
echo /etc/default/forkling >"$root/DEBIAN/conffiles"
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)

# It insists on a source package's control file, even an empty one.
install -D /dev/null "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O root/usr/bin/forkling | sed 's/^shlibs:Depends=//')

# What builds the disks is only recommended: a machine can be given a filled cache instead.
cat >"$root/DEBIAN/control" <<END
Package: forkling
Version: $version
Architecture: amd64
Maintainer: $maintainer
Section: admin
Priority: optional
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $libraries, adduser, ca-certificates, e2fsprogs, passwd
Recommends: debian-archive-keyring, fakechroot, fakeroot, mmdebstrap, qemu-system-x86, uidmap
Suggests: openssh-client
Description: snapshot-and-fork microVM engine
 Forkling runs Linux sandboxes in microVMs that pause to disk, resume in
 milliseconds with their processes intact, and fork copy-on-write.
 .
 This package has the program, the guests' kernel and a systemd service.
END

package=$folder/forkling_${version}_amd64.deb
rm -f "$folder"/forkling_*_amd64.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >&2
echo "$package"
