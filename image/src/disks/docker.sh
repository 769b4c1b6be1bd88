#!/bin/sh
# Has the Docker engine start at each boot.
set -eu

usermod --append --groups docker user
mkdir -p /etc/docker /etc/containerd /etc/forkling/boot.d
# Under /user, containers are limited and held together with all other user processes.
echo '{"cgroup-parent": "/user/docker", "log-driver": "local"}' >/etc/docker/daemon.json
cat >/etc/containerd/docker.toml <<'END'
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri"]
END

# dockerd would start containerd itself, but gives it only 15 seconds.
cat >/etc/forkling/boot.d/docker <<'END'
#!/bin/sh
set -eu
start() {
    setsid "$@" >>"/var/log/$1.log" 2>&1 &
    until is_up; do
        kill -0 $! 2>/dev/null || { echo "$1 has ended; see /var/log/$1.log" && exit 1; }
        sleep 0.2
    done
}
mount --make-rshared /
is_up() { [ -S /run/containerd/containerd.sock ]; }
start containerd --config /etc/containerd/docker.toml
is_up() { [ -S /run/docker.sock ] && curl -sfo /dev/null --unix-socket /run/docker.sock http://docker/_ping; }
start dockerd --containerd /run/containerd/containerd.sock
END
chmod 755 /etc/forkling/boot.d/docker
