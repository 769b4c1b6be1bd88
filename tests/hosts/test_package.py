"""The Debian package, under a real systemd."""

import pytest
from machine import Amd, Machine
from parts import PARTS, PROGRAM, REPOSITORY, sh

RELEASE = "90ad3c7"
HOST = Amd("6.12", systemd=True)

TOOLS = """
as_service() {
    runuser -u forkling -- env FORKLING_HOME=/var/lib/forkling FORKLING_CACHE=/var/cache/forkling \\
        forkling "$@"
}
as_someone() {
    runuser -l someone -c "FORKLING_CACHE=/test/cache forkling $*"
}
daemon() {
    systemctl show --value --property MainPID forkling
}
expect_state() {
    test "$(as_service eval work 'x += 1; x')" = "$1"
    as_service exec work -- pgrep -x sleep
    # No command has started a daemon of its own.
    as_service status | grep -x "pid  *$(daemon)"
}
"""

INSTALL_THE_LAST_RELEASE = """
dpkg --install /test/old.deb
cp -a /test/old-cache /var/cache/forkling
cp -an /test/cache/images /var/cache/forkling
chown -R forkling: /var/cache/forkling
# Its set-up would build a disk that this test does not use.
mkdir /run/systemd/system/forkling.service.d
printf '[Service]\\nExecStartPre=\\n' >/run/systemd/system/forkling.service.d/no-setup.conf
systemctl enable --now forkling
until as_service status; do systemctl --quiet is-active forkling; sleep 1; done
as_service create -t base --name work --memory 256M
as_service eval work 'x = 0'
as_service exec -d work -- sleep 1d
"""

UPGRADE = """
rm -r /run/systemd/system/forkling.service.d
old=$(daemon)
dpkg --install /test/new.deb
test "$(daemon)" != "$old"
expect_state 1
systemd-analyze verify --man=no /usr/lib/systemd/system/forkling*.service 2>&1 | tee verified
test ! -s verified
grep '^forkling:' /etc/subuid /etc/subgid
as_service doctor | tee doctor
grep '^ok  *userfaultfd' doctor
grep '^ok  *cgroup' doctor
"""

UPGRADE_UNDER_LOAD = """
keep_asking() {
    set +x
    until [ -e upgraded ]; do
        "$@" || echo "$*" >>failed
    done
}
key=$(cat /var/lib/forkling/key)
keep_asking curl -fsS -o /dev/null -H "X-API-KEY: $key" -X POST \\
    http://127.0.0.1:7410/forkling/v1/sandboxes/work/resume &
keep_asking as_service eval work 'x += 1; x' >counted &
old=$(daemon)
dpkg --install /test/new.deb
test "$(daemon)" != "$old"
touch upgraded
wait
test ! -e failed
# No step was lost or taken twice.
seq 2 "$(tail -n 1 counted)" | cmp - counted
as_service eval work 'x = 0'
"""

LOG_OUT = """
useradd --create-home --groups kvm someone
chown -R someone /test/cache
systemd-run --unit login --uid someone --property PAMName=login --setenv FORKLING_CACHE=/test/cache \\
    sh -ec 'forkling create -t base --name own --memory 256M; forkling eval own "y = 7"
        touch ~/ready; sleep 1d'
until [ -e /home/someone/ready ]; do systemctl --quiet is-active login; sleep 5; done
loginctl terminate-user someone
while loginctl show-user someone >/dev/null; do sleep 1; done
as_someone ls | grep 'own .*paused'
test "$(as_someone eval own y)" = 7
as_someone stop
expect_state 1
"""

AFTER_A_REBOOT = """
systemctl is-active forkling
expect_state 2

echo FORKLING_SERVE=--port=7411 >>/etc/default/forkling
systemctl restart forkling
curl -fsS http://127.0.0.1:7411/ready
curl -sS http://127.0.0.1:7410/ready && exit 1
expect_state 3

dpkg --remove forkling
systemctl is-active forkling && exit 1
dpkg --install /test/new.deb
systemctl is-enabled forkling
systemctl start forkling
expect_state 4

dpkg --purge forkling
test ! -e /var/cache/forkling
test ! -L /etc/systemd/system/multi-user.target.wants/forkling.service
test -s /var/lib/forkling/catalog.sqlite
"""


@pytest.fixture
def package(folder):
    sh('mv "$("$1" "$2" .)" new.deb', REPOSITORY / "scripts/package.sh", PROGRAM, cwd=folder)
    return folder / "new.deb"


def test_lintian_finds_nothing_and_each_command_has_a_man_page(package):
    sh('lintian --fail-on error,warning "$1" >&2', package)
    files = sh('dpkg-deb --contents "$1"', package)
    assert "./lib" not in files
    for page in ["forkling", "forkling-fork", "forkling-template-build"]:
        assert f"./usr/share/man/man1/{page}.1.gz" in files


def test_install_upgrade_log_out_reboot_and_remove(folder, package):
    release = PARTS / f"release-{RELEASE}"
    script = """scripts/build-release.sh "$1" "$2"
        git archive "$1" scripts packaging docs README.md LICENSE | tar -x -C "$3"
        mv "$("$3/scripts/package.sh" "$2/forkling" "$3")" "$3/old.deb"
        cp -a "$2/cache" "$3/old-cache" """
    sh(script, RELEASE, release, folder, cwd=REPOSITORY)
    machine = Machine(folder, [package, folder / "old.deb", folder / "old-cache"])
    machine.run(HOST, TOOLS + INSTALL_THE_LAST_RELEASE + UPGRADE + UPGRADE_UNDER_LOAD + LOG_OUT)
    machine.run(HOST, TOOLS + AFTER_A_REBOOT)
