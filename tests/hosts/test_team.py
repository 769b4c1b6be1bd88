"""The commands of docs/team.md, as they stand, on a host with systemd and no network."""

import re

from machine import Amd, Machine
from parts import PROGRAM, REPOSITORY, sh

BEFORE = """
sudo() {
    local user=root
    [ "$1" != -u ] || { user=$2; shift 2; }
    runuser -u "$user" -- env -i PATH=/usr/sbin:/usr/bin "$@"
}
echo 127.0.0.1 sandboxes.example.com >>/etc/hosts
mount --mkdir --bind /test/cache /var/cache/forkling
unset FORKLING_HOME FORKLING_CACHE
cd /srv && cp /test/forkling_*.deb .
"""

AFTER = """
test "$(forkling exec work -- cat /root/note)" = hello
test "$(FORKLING_KEY="$(cat support-backend.key)" forkling ls --json)" = '[]'
FORKLING_KEY="$(cat support-dashboard.key)" forkling ls && exit 1
forkling events work | grep 'sandbox.created .* by laptop'
"""


def test_the_guide_leads_from_an_empty_host_to_two_projects_behind_tls(folder):
    package = sh('"$1" "$2" .', REPOSITORY / "scripts/package.sh", PROGRAM, cwd=folder).strip()
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/team.md").read_text(), re.DOTALL)
    Machine(folder, [folder / package]).run(Amd("6.12", systemd=True), BEFORE + "".join(blocks) + AFTER)
