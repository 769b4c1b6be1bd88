#!/bin/sh
# A test host's first process, in BusyBox: mounts the disks, and leaves the step on the root for the next one.
set -e
export PATH=/bin
/bin/busybox --install -s /bin
mkdir -p /dev /root /proc
mount -t proc proc /proc
mount -t devtmpfs dev /dev
# One of KVM's two modules is for the other vendor.
for module in /modules/*; do insmod "$module" 2>/dev/null || true; done
until [ -b /dev/vdb ] || [ -b /dev/sdb ]; do sleep 0.1; done
mount -t ext4 "$(findfs LABEL=root)" /root
mkdir -p /root/test
mount -t ext4 "$(findfs LABEL=test)" /root/test
ip link set lo up
cp /step /step.sh /root
mount --move /dev /root/dev
# The kernel puts the options that it does not know before the next process's name.
shift $(($# - 1))
exec switch_root /root "$1"
