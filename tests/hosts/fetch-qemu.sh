#!/bin/sh
# Unpacks QEMU from the backports of a Debian release into the current folder, with a wrapper that finds its files.
set -eu

echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $1-backports main" |
    "$(dirname "$0")/../common/private-apt.sh"
apt-get --config-file "$PWD/apt.conf" download qemu-system-x86 qemu-system-common qemu-system-data seabios
for package in ./*.deb; do
    dpkg-deb --extract "$package" .
done
rm -r lists pool ./*.deb

cat >qemu-system-x86_64 <<'END'
#!/bin/sh
usr=$(dirname "$0")/usr
export QEMU_MODULE_DIR="$usr/lib/x86_64-linux-gnu/qemu"
exec "$usr/bin/qemu-system-x86_64" "$@" -L "$usr/share/qemu" -L "$usr/share/seabios"
END
chmod +x qemu-system-x86_64
