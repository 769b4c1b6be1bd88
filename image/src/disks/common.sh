#!/bin/sh
# Runs inside a freshly bootstrapped Debian, and makes it a sandbox's root.
set -eu
export HOME=/root
unset TMPDIR

# With `*` for a password, the account has none and yet is not locked, which sshd would refuse.
useradd --password '*' --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
# The host name changes with every fork, and sudo would try to resolve each new one.
echo 'Defaults !fqdn' >>/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# A sandbox is disposable, so pip may change the system's Python.
cat >/etc/pip.conf <<'END'
[global]
break-system-packages = true
root-user-action = ignore
disable-pip-version-check = true
END

# There is no init system to ask.
for command in reboot:b poweroff:o halt:o; do
    printf '#!/bin/sh\nsync\necho %s >/proc/sysrq-trigger\n' "${command#*:}" >"/usr/local/sbin/${command%:*}"
    chmod 755 "/usr/local/sbin/${command%:*}"
done

# OpenSSL is to load the agent's provider. The file in /etc stays as its package has it, so that upgrades ask nothing.
dpkg-divert --local --rename --add /usr/lib/ssl/openssl.cnf
printf '.include %s\n' /etc/ssl/openssl.cnf /run/forkling/openssl.cnf >/usr/lib/ssl/openssl.cnf

# `forkling ssh` makes a key of its own.
rm -f /etc/ssh/ssh_host_*
