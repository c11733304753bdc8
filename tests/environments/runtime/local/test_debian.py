"""Tests that run ordinary Debian packages, in images that resemble the official ones."""

import hashlib
import socket
import subprocess

import httpx
import psycopg
import pytest

from tests.support.api import LOOPBACK_OPTIONS
from tests.support.needs import needs_egress, needs_many_users, on_local
from tests.support.package_index import write_wheel
from tests.support.registry import layer
from tests.support.runtimes import row_of
from tests.support.waiting import eventually

pytestmark = [on_local, needs_many_users]

PATH = "PATH=/usr/lib/postgresql/15/bin:/usr/local/bin:/usr/sbin:/usr/bin"
POSTGRES_ENTRY_POINT = """#!/bin/sh
set -e
if [ "$(id -u)" = 0 ]; then
    chown postgres "$PGDATA" && chmod 700 "$PGDATA"
    exec setpriv --reuid=postgres --regid=postgres --init-groups "$0" "$@"
fi
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    initdb -E UTF8 --no-sync --auth=trust
    echo 'host all all all trust' >>"$PGDATA/pg_hba.conf"
fi
exec "$@" -k /tmp -h '*'
"""


@pytest.fixture
def debian(registry, debian_layer):
    return lambda name, files=None, Env=(), **config: registry.push(
        name, [debian_layer, layer(files or {})], Env=[PATH, *Env], **config
    )


def address(workload):
    row = row_of(workload)
    return row.pod_ip, row.pod_ports["web"]


def test_nginx_runs_as_root_on_port_80_and_its_workers_as_another_user(api, runtime, debian):
    image = debian("nginx", Cmd=["nginx", "-g", "daemon off;"], StopSignal="SIGQUIT")
    version = runtime.template(api, image=image, ports=[{"port": 80}], readiness={"path": "/"})
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    assert (
        "Welcome to nginx"
        in httpx.get("http://{}:{}/".format(*address(environment)), **LOOPBACK_OPTIONS).text
    )
    owners = (
        "for each in /proc/[0-9]*; do grep -qx nginx $each/comm && awk '/^Uid/ {print $2}' $each/status; done"
    )
    assert runtime.output(environment, f"({owners}) | sort -u") == "0\n33\n"


def test_postgresql_changes_user_and_keeps_its_data_through_a_sleep(api, runtime, debian):
    data = "/var/lib/postgresql/data"
    config = {"Entrypoint": ["/entry"], "Cmd": ["postgres"], "Volumes": {data: {}}, "StopSignal": "SIGINT"}
    image = debian("postgres", {"entry": POSTGRES_ENTRY_POINT}, Env=[f"PGDATA={data}"], **config)
    version = runtime.template(api, image=image, ports=[{"port": 5432, "protocol": "tcp"}])
    environment = runtime.settle(api.environment(template=version["name"]), "active")

    def connect():
        host, port = address(environment)
        return eventually(lambda: psycopg.connect(host=host, port=port, user="postgres", autocommit=True))

    with connect() as database:
        database.execute("CREATE TABLE notes AS SELECT 'kept' AS note")
        environment.do("suspend")
        runtime.settle(environment, "suspended")
    environment.do("wake")
    runtime.settle(environment, "active")
    with connect() as database:
        assert database.execute("SELECT note FROM notes").fetchall() == [("kept",)]
    assert "database system was shut down at" in api.read(f"{environment.path}/logs")["logs"]

    instance = runtime.settle(api.instance(template=version["name"]), "Running")
    socket.create_connection(("127.0.0.1", row_of(instance).public_ports["web"])).close()
    environment.delete()
    runtime.settle(environment, "deleted")
    assert not (runtime.store / "v1" / environment.id).exists()


@needs_egress
def test_sudo_apt_get_and_a_setuid_program_work(api, runtime, debian, package_index, tmp_path):
    (tmp_path / "tool/DEBIAN").mkdir(parents=True)
    control = "Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: A setuid id\n"
    (tmp_path / "tool/DEBIAN/control").write_text(control)
    install = "#!/bin/sh\nuseradd keeper && install -o keeper -m 4755 /usr/bin/id /usr/bin/tool"
    (script := tmp_path / "tool/DEBIAN/postinst").write_text(install), script.chmod(0o755)
    subprocess.run(
        ["dpkg-deb", "--build", tmp_path / "tool", deb := package_index.folder / "tool.deb"], check=True
    )
    digest = hashlib.sha256(deb.read_bytes()).hexdigest()
    listing = f"{control}Filename: tool.deb\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
    (package_index.folder / "Packages").write_text(listing)
    source = f"deb [trusted=yes] http://host.kimo.internal:{package_index.server_port}/ ./"
    files = {"etc/apt/sources.list": source, "etc/sudoers.d/all": "www-data ALL=NOPASSWD: ALL\n"}
    version = runtime.template(api, image=debian("sudo", files, User="www-data"), egress=True)
    session = runtime.session(api, template=version["name"])
    script = "sudo apt-get update >&2 && sudo apt-get install -y tool >&2 && whoami && tool -un"
    assert runtime.output(session, script) == "www-data\nkeeper\n"


def test_a_package_that_setup_installs_with_pip_is_in_every_workspace(api, runtime, debian, tmp_path):
    wheel = write_wheel(tmp_path)
    image = debian("python", {wheel.name: wheel.read_bytes()})
    version = runtime.template(api, image=image, setup=f"pip install --break-system-packages /{wheel.name}")
    session = runtime.session(api, template=version["name"])
    assert runtime.output(session, "id -u; greet") == "0\nhello from pip\n"
    in_venv = f"""python3 -m venv --without-pip v && pip --python v/bin/python -q install /{wheel.name}
        ls v/bin/greet"""
    assert runtime.output(session, in_venv) == "v/bin/greet\n"
