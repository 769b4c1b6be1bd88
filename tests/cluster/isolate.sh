#!/bin/sh
# Runs a command on a stand-in for a node: in network, mount, PID, UTS, IPC and cgroup namespaces of its own.
# No route leads out, the machine's settings are read-only, and every process ends with the command.
# What the node stores is removed afterwards, and its logs stay in target/cluster/logs.
set -eu
self=$(realpath "$0")
repository=$(realpath "$(dirname "$self")/../..")
folder=$repository/target/cluster
# cluster.py has the same.
address=10.77.0.1

fail() {
    echo "isolate: $*" >&2
    exit 1
}

is_unified() {
    [ -e /sys/fs/cgroup/cgroup.controllers ]
}

# Prints this process's control group in each hierarchy.
own_groups() {
    while IFS=: read -r _ controllers path; do
        if is_unified; then hierarchy=; else hierarchy=${controllers#name=} && hierarchy=${hierarchy:-unified}; fi
        if [ -d "/sys/fs/cgroup/$hierarchy$path" ]; then echo "/sys/fs/cgroup/$hierarchy${path%/}"; fi
    done </proc/self/cgroup
}

# In version 2, a group that hands out controllers may hold no process.
hand_out_controllers() {
    mkdir "$1/shell"
    echo 0 >"$1/shell/cgroup.procs"
    sed 's/[^ ]\+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

clean_up() {
    for group in $groups; do
        [ ! -d "$group/$name" ] || find "$group/$name" -depth -type d -exec rmdir {} + || true
    done
    rm -rf "$folder/node"
}

outside() {
    exec 9>"$folder/lock"
    flock --nonblock 9 || fail "another cluster is running from $folder"
    # The node's groups are beneath this process's, so that the machine's limits still apply.
    name=forkling-cluster-$$
    groups=$(own_groups)
    trap clean_up EXIT
    trap 'exit 130' INT TERM
    rm -rf "$folder/node" "$folder/logs"
    mkdir -p "$folder/node" "$folder/logs"
    if is_unified; then hand_out_controllers "$groups"; fi
    for group in $groups; do
        mkdir "$group/$name"
        if ! is_unified && [ -e "$group/cpuset.cpus" ]; then
            cat "$group/cpuset.cpus" >"$group/$name/cpuset.cpus"
            cat "$group/cpuset.mems" >"$group/$name/cpuset.mems"
        fi
    done
    # Without the caller's variables, no proxy, key or cluster of theirs can be used by mistake.
    env -i PATH="$folder/tools/bin:$folder/debian/usr/bin:$folder/debian/usr/sbin:$repository/target/minio/bin:$PATH:/usr/sbin" \
        HOME=/var/lib/home LANG=C.UTF-8 TERM="${TERM:-dumb}" \
        unshare --net --mount --pid --uts --ipc --kill-child "$self" --join "$name" "$groups" "$@" 9>&-
}

# Moves into the node's groups, and keeps each within reach for when /sys is mounted anew.
join() {
    mount -t tmpfs node /run
    for group in $2; do
        echo 0 >"$group/$1/cgroup.procs"
        if is_unified; then hierarchy=; else hierarchy=$(echo "$group" | cut -d/ -f5); fi
        mkdir -p "/run/groups/$hierarchy"
        mount --bind "$group/$1" "/run/groups/$hierarchy"
    done
    shift 2
    exec unshare --cgroup "$self" --inside "$@"
}

mount_system() {
    mount -t proc proc /proc
    umount --recursive --lazy /sys
    mount -t sysfs -o ro sysfs /sys
    if [ -e /run/groups/cgroup.controllers ]; then
        mount --move /run/groups /sys/fs/cgroup
        hand_out_controllers /sys/fs/cgroup
    else
        mount -t tmpfs groups /sys/fs/cgroup
        for hierarchy in /run/groups/*; do
            mkdir "/sys/fs/cgroup/${hierarchy##*/}"
            mount --move "$hierarchy" "/sys/fs/cgroup/${hierarchy##*/}"
        done
    fi
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    # The kubelet would set these on the machine. It finds them set, in plain files.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        cover "/proc/sys/${setting%=*}" "${setting#*=}"
    done
}

# Usage: cover FILE TEXT
cover() {
    file=$(mktemp /run/cover.XXXXXX)
    echo "$2" >"$file"
    chmod 644 "$file"
    mount --bind "$file" "$1"
}

inside() {
    mount_system
    mount --bind "$folder/node" /var/lib
    mount --bind "$folder/logs" /var/log
    mkdir "$HOME"
    # It may be a link into the machine's /run.
    resolver=$(realpath --canonicalize-missing /etc/resolv.conf)
    case $resolver in /run/*) install -D /dev/null "$resolver" ;; esac
    cover /etc/resolv.conf "nameserver $address"
    cover /etc/hosts "127.0.0.1 localhost node"
    mount --make-rshared /
    hostname node
    ip link set lo up
    # A bridge without an address of its own takes that of a port, and loses it with that pod.
    ip link add pods address 02:00:00:77:00:01 type bridge
    ip address add "$address/24" dev pods
    ip link set pods up
    # This shell stays the first process, to reap orphans.
    "$@"
}

case "${1:-}" in
'') fail "usage: $0 COMMAND..." ;;
--join) shift && join "$@" ;;
--inside) shift && inside "$@" ;;
--delegated) shift && outside "$@" ;;
*)
    [ "$(id -u)" -eq 0 ] || fail "the kubelet needs root"
    if is_unified; then exec systemd-run --quiet --scope --property=Delegate=yes "$self" --delegated "$@"; fi
    outside "$@"
    ;;
esac
