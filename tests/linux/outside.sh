#!/bin/sh
# Runs as the first process of new namespaces, which have no route to any real network. Puts a second network
# namespace beside them to stand for the rest of the world, serves the folder $1 there, and runs the other arguments.
set -eu
here=$(dirname "$0")
files=$1
shift
PATH=$PATH:/usr/sbin:/sbin

mount -t tmpfs tmpfs /run
echo 'nameserver 203.0.113.53' >"$files/resolv.conf"
echo '127.0.0.1 localhost' >"$files/hosts"
# The first may be a link into /run, which is now empty.
mkdir -p "$(dirname "$(readlink -m /etc/resolv.conf)")"
[ -e /etc/resolv.conf ] || touch /etc/resolv.conf
mount --bind "$files/resolv.conf" /etc/resolv.conf
mount --bind "$files/hosts" /etc/hosts

ip link set lo up
ip netns add world
ip link add near type veth peer name far netns world
ip address add 203.0.113.1/24 dev near
ip link set near up
for address in 203.0.113.10/24 203.0.113.20 203.0.113.53 10.9.0.5 10.8.0.5 169.254.169.254; do
    ip -n world address add "$address" dev far
done
ip -n world link set far up
ip route add default via 203.0.113.10

ip netns exec world dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --log-queries \
    --listen-address=203.0.113.53 --bind-interfaces --local=/test/ --txt-record=note.files.test,hello \
    --host-record=files.test,203.0.113.10 --host-record=other.test,203.0.113.20 \
    --host-record=metadata.files.test,169.254.169.254 --host-record=home.files.test,127.0.0.1 \
    --host-record=office.files.test,10.9.0.5 --host-record=forged.files.test,203.0.113.20 \
    2>"$files/dns.log" &
ip netns exec world python3 "$here/outside.py" "$files" &
# So that what is closed on this side is not merely absent.
python3 "$here/outside.py" "$files" &
"$@"
