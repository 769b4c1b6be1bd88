#!/bin/sh
# Turns root.tar into disk.ext4. Runs under fakeroot, which keeps owners, set-user-ID bits and
# device nodes for a builder who is not root.
set -eu
umask 022

mkdir root
tar --extract --file root.tar --directory root --numeric-owner --same-owner --same-permissions --checkpoint=1000
rm root.tar

# Remove what came from the building machine. mmdebstrap uses these files until it exits.
(
    cd root/etc
    rm -f apt/apt.conf.d/99builder apt/sources.list apt/sources.list.d/* hostname hosts machine-id resolv.conf
    { cat apt/sources.list.public && echo; } >apt/sources.list
    rm apt/sources.list.public
    echo sandbox >hostname
    printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >hosts
    : >machine-id
    : >resolv.conf
)
find root/var/log -type f -exec truncate --size=0 {} +

# Whole block groups of 128 MiB, because groups added by growing copy the inode count of these. The
# size allows a block more for each file, and 80 MiB for metadata, the journal and free room.
files=$(find root | wc -l)
kibibytes=$(du --summarize --apparent-size --block-size=1K root | cut -f1)
groups=$(((kibibytes + 4 * files + 81920) / 131072 + 1))
groups_for_inodes=$(((files + 1024) / 8192 + 1))
[ "$groups" -ge "$groups_for_inodes" ] || groups=$groups_for_inodes
truncate --size=$((groups * 128))M disk.ext4

# Every feature is listed, since defaults differ between machines. meta_bg lets the mounted file
# system grow without limit. The journal is small, because each sandbox stores what it writes there.
features=sparse_super,large_file,filetype,dir_index,ext_attr,extent,huge_file,flex_bg,meta_bg
features=$features,has_journal,metadata_csum,64bit,dir_nlink,extra_isize
mke2fs -q -t ext4 -T default -O "none,$features" -b 4096 -I 256 -i 16384 -m 0 -J size=16 -E root_owner=0:0 -d root disk.ext4
