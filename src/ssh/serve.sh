#!/bin/sh
# Serves one SSH connection on standard input and output, for whoever holds the public key in the first argument.
set -eu
umask 077

sshd=$(PATH=$PATH:/usr/sbin:/sbin command -v sshd) || {
    echo "forkling: the sandbox has no sshd; use a template that has openssh-server" >&2
    exit 127
}
folder=/run/forkling/ssh
mkdir -p $folder
(umask 022 && mkdir -p /run/sshd)
if [ ! -e $folder/key ]; then
    ssh-keygen -q -t ed25519 -N '' -f $folder/key.$$
    ln $folder/key.$$ $folder/key 2>/dev/null || true
    rm $folder/key.$$ $folder/key.$$.pub
fi

{
    # A pause cuts the connection without closing this input, so sshd must notice by itself.
    cat <<END
HostKey $folder/key
AuthorizedKeysFile none
AuthorizedKeysCommand /bin/echo $1
AuthorizedKeysCommandUser root
AuthenticationMethods publickey
LoginGraceTime 10m
ClientAliveInterval 60
PrintMotd no
PrintLastLog no
AcceptEnv LANG LC_* GIT_PROTOCOL
Subsystem sftp internal-sftp
END
    # Sessions get the variables that any command has, except those of several lines, which sshd cannot set.
    awk 'BEGIN {
        printf "SetEnv"
        for (name in ENVIRON) {
            value = ENVIRON[name]
            if (name !~ /^[A-Za-z_][A-Za-z0-9_]*$/ || name ~ /^(HOME|USER|LOGNAME|SHELL|PWD|SHLVL|_)$/ || value ~ /[\r\n]/) continue
            gsub(/[\\"]/, "\\\\&", value)
            printf " \"%s=%s\"", name, value
        }
        print ""
    }'
} >$folder/config.$$
mv $folder/config.$$ $folder/config
umask 022
exec "$sshd" -i -e -f $folder/config -o LogLevel=ERROR
