#!/bin/sh
# Puts the programs of a Kubernetes cluster into target/cluster, unless they are there.
# Debian's packages are only unpacked, since installing them would start their services.
set -eu
cd "$(dirname "$0")/../.."
mkdir -p target/cluster
cd target/cluster

from_conda="kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm coredns traefik=3"
from_debian="containerd containernetworking-plugins etcd-server prometheus runc"
# Debian 12 has it in the package prometheus.
if apt-cache show promtool 2>/dev/null | grep -q '^Version:'; then from_debian="$from_debian promtool"; fi
[ "$(cat installed 2>/dev/null)" != "$from_conda $from_debian" ] || exit 0

conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "fetch-tools: Kubernetes comes from conda-forge; put micromamba, mamba or conda on the PATH" >&2
    exit 1
}
rm -rf installed tools debian debs
# shellcheck disable=SC2086 # one word for each package
"$conda" create --yes --quiet --prefix "$PWD/tools" --override-channels --channel conda-forge $from_conda >/dev/null
mkdir debs
# shellcheck disable=SC2086 # one word for each package
(cd debs && apt-get download -qq -o APT::Sandbox::User="$(id -un)" $from_debian)
for package in debs/*.deb; do
    dpkg --extract "$package" debian
done
rm -r debs
echo "$from_conda $from_debian" >installed
