#!/bin/bash
# Runs a test's step, as the first process or under systemd, and turns the machine off.
export PATH=/usr/sbin:/usr/bin:/test HOME=/root
if [ $$ = 1 ]; then
    mount -t proc proc /proc
    mount -t sysfs sys /sys
    mount -t tmpfs tmp /tmp
fi
# On a terminal, programs would draw their progress.
bash -euxo pipefail /step.sh 2>&1 </dev/null | cat
echo "step-exit ${PIPESTATUS[0]}"
# This waits until the serial port has sent all.
stty onlcr <&1
[ $$ = 1 ] || exec systemctl poweroff
echo u >/proc/sysrq-trigger
sync
echo o >/proc/sysrq-trigger
sleep infinity
