#!/bin/sh
# Unpacks QEMU from the backports of a Debian release into the current folder, with a wrapper that finds its files.
set -eu

mkdir -p apt/lists/partial
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $1-backports main" >apt/sources.list
apt() {
    apt-get -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$PWD/apt/lists" \
        -o Dir::State::Status=/dev/null -o Dir::Cache="$PWD/apt" -o APT::Sandbox::User="$(id -un)" "$@"
}
apt update --error-on=any
apt download qemu-system-x86 qemu-system-common qemu-system-data seabios
for package in ./*.deb; do
    dpkg-deb --extract "$package" .
done
rm -r apt ./*.deb

cat >qemu-system-x86_64 <<'END'
#!/bin/sh
usr=$(dirname "$0")/usr
export QEMU_MODULE_DIR="$usr/lib/x86_64-linux-gnu/qemu"
exec "$usr/bin/qemu-system-x86_64" "$@" -L "$usr/share/qemu" -L "$usr/share/seabios"
END
chmod +x qemu-system-x86_64
