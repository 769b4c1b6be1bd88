"""Forks a running Compose stack with PostgreSQL, tries another migration in each fork, and keeps the one that
passes. The parent's data stays as it was.

It needs `forkling` on the path, and egress to Docker Hub or to a mirror of it:

    python examples/migrations.py [--mirror URL] [--restart]
"""

import argparse
import json
import subprocess
import sys

COMPOSE = """
services:
  db:
    image: postgres:17
    environment: {POSTGRES_PASSWORD: example}
    ports: ["5432:5432"]
  app:
    build:
      dockerfile_inline: |
        FROM postgres:17
        ENV PGHOST=db PGUSER=postgres PGPASSWORD=example
    entrypoint: [sleep, 365d]
"""
DATA = """
CREATE TABLE orders (id serial PRIMARY KEY, price text);
INSERT INTO orders (price) VALUES ('19.99'), ('$5.00'), ('1,200.50');
"""
MIGRATIONS = {
    "cast": "ALTER TABLE orders ALTER price TYPE numeric USING price::numeric",
    "drop the odd rows": "DELETE FROM orders WHERE price !~ '^[0-9.]+$';"
    "ALTER TABLE orders ALTER price TYPE numeric USING price::numeric",
    "clean first": "ALTER TABLE orders ALTER price TYPE numeric USING translate(price, '$,', '')::numeric",
}
CHECK = "SELECT sum(price) = 1225.49 FROM orders"
# A server that had started again would give another time.
LOOK = "SELECT pg_postmaster_start_time(), string_agg(price::text, ' ' ORDER BY id) FROM orders"


def forkling(*arguments: str) -> str:
    return subprocess.check_output(["forkling", *arguments], text=True).rstrip()


def shell(sandbox: str, script: str, *arguments: str) -> str:
    return forkling("exec", sandbox, "--", "sh", "-ec", script, "sh", *arguments)


def sql(sandbox: str, statements: str) -> str:
    """Runs them in the application's container, which reaches the database over the stack's network."""
    return shell(sandbox, 'docker exec shop-app-1 psql -Atqc "$1"', statements)


def start_stack(sandbox: str, mirror: str | None) -> None:
    if mirror:
        edit = 'jq ". + $1" /etc/docker/daemon.json >new.json; mv new.json /etc/docker/daemon.json'
        reload = "pkill -HUP dockerd; until docker info | grep -q Mirrors; do sleep 1; done"
        shell(sandbox, f"{edit}; {reload}", json.dumps({"registry-mirrors": [mirror]}))
    shell(sandbox, 'mkdir shop; cd shop; echo "$1" >compose.yaml', COMPOSE)
    shell(sandbox, "cd shop; docker compose pull -q db; docker compose --progress plain up --detach >&2")
    shell(sandbox, "timeout 900 docker exec shop-app-1 sh -c 'until pg_isready -q; do sleep 1; done'")
    sql(sandbox, DATA)


def passes(sandbox: str, migration: str) -> bool:
    try:
        sql(sandbox, migration)
        return sql(sandbox, CHECK) == "t"
    except subprocess.CalledProcessError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mirror", help="a mirror of Docker Hub, as the sandbox reaches it")
    parser.add_argument("--restart", action="store_true", help="stop the daemon before the forks")
    options = parser.parse_args()

    parent = forkling("create", "-t", "docker")
    try:
        start_stack(parent, options.mirror)
        print("before:", sql(parent, LOOK))
        forkling("pause", parent)
        if options.restart:
            forkling("stop")

        kept = []
        for name, migration in MIGRATIONS.items():
            fork = forkling("fork", parent)
            if passes(fork, migration):
                print(f"passed: {name}\nits data: {sql(fork, LOOK)}")
                forkling("pause", fork)
                kept.append(fork)
            else:
                print("failed:", name)
                forkling("rm", fork)
        print("parent:", sql(parent, LOOK))
    except BaseException:
        forkling("rm", "--tree", parent)
        raise
    forkling("pause", parent)
    print("paused:", parent, *kept)
    return 0 if kept else 1


if __name__ == "__main__":
    sys.exit(main())
