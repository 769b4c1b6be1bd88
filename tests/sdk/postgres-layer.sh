#!/bin/sh
# Writes to the first argument a root file system that starts PostgreSQL as the image `postgres` does, from Debian's packages.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

output=$1
# LLVM and Z3 are for the query compiler, which is not used.
mmdebstrap --quiet --variant=extract --include=postgresql,busybox-static bookworm - | tar -x -C "$work" \
    --exclude=./dev --exclude=./usr/share/doc --exclude=./usr/share/i18n --exclude=./usr/share/locale --exclude=./usr/share/man \
    --exclude='libLLVM*' --exclude='libz3*' --exclude=bitcode --exclude='*perl*' --exclude=gconv
cd "$work"
mkdir -p opt/bin tmp var/lib/postgresql var/run/postgresql
chmod 755 . && chmod 1777 tmp var/lib/postgresql var/run/postgresql
for name in $(bin/busybox --list); do ln -s /bin/busybox "opt/bin/$name"; done
ln -sf /bin/busybox bin/sh
ln -sf "/$(echo usr/lib/postgresql/*/bin)" opt/postgres
echo 'postgres:x:999:999::/var/lib/postgresql:/bin/sh' >etc/passwd
cat >opt/bin/start <<'END'
#!/bin/sh
set -eu
echo "$POSTGRES_PASSWORD" >/tmp/password
initdb --no-sync --locale=C --auth=password --pwfile=/tmp/password
echo 'host all all all password' >>"$PGDATA/pg_hba.conf"
exec postgres -c listen_addresses='*' -c jit=off
END
chmod 755 opt/bin/start
tar --create --owner=0 --group=0 --file "$output" .
