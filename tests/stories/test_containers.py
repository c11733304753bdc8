"""End-to-end tests of what a user can do in a pod, and of the isolation between tenants."""

import json
import os
import shutil
import sys

import psutil
import pytest

from tests.support import package_index as packages
from tests.support.needs import need, needs_containers, needs_egress, only_local
from tests.support.waiting import eventually

pytestmark = needs_containers

# This script tries each port at each address, and prints those that accept a connection.
SCAN = """import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
addresses, ports = json.load(sys.stdin)
def is_open(address, port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((address, port)) == 0
targets = [(address, port) for address in addresses for port in ports]
with ThreadPoolExecutor(50) as threads:
    print([target for target, found in zip(targets, threads.map(is_open, *zip(*targets))) if found])"""


def test_the_user_has_a_name_a_shell_and_its_workspace_as_its_home(stack):
    need(shutil.which("ssh"), "It needs ssh")
    session = stack.session()
    script = """mkdir .ssh; printf 'Host box\\nPort 2222\\n' >.ssh/config; chmod 600 .ssh/config
        ssh -G box 2>/dev/null | grep '^port '; whoami; test -x "$(grep ^user: /etc/passwd | cut -d: -f7)" """
    assert session.output(script) == "port 2222\nuser\n"


def test_what_pip_and_npm_install_is_in_a_snapshot(stack, tmp_path):
    need(stack.namespace is None or shutil.which("npm"), "The test cluster's pods have this machine's npm")
    session = stack.api.session(template="base").becomes("running")
    for file in (packages.write_wheel(tmp_path), packages.write_tarball(tmp_path)):
        stack.api.put(session.file(file.name), content=file.read_bytes()).raise_for_status()
    # The test cluster's `python3` is a virtual environment, where the real image has a system-wide one.
    pip = f"{sys.base_prefix}/bin/python3 -m pip" if stack.namespace else "pip"
    offline = "--no-index --break-system-packages"
    session.output(
        f"{pip} install {offline} greet*.whl && npm install -g --offline ./greet-js.tgz && rm greet*"
    )
    fork = stack.api.session(snapshot_id=session.snapshot().becomes("ready").id).becomes("running")
    assert fork.output("greet; greet-js") == "hello from pip\nhello from npm\n"


@only_local
@needs_egress
def test_base_installs_from_the_machines_indexes_and_shows_nothing_of_kimo(stack):
    session = stack.api.session(template="base").becomes("running")
    script = """pip install -q greet && npm install -g --silent greet-js && greet && greet-js
        mkdir /app && cd /app && git init -q
        git -c user.name=a -c user.email=a@b commit -qm first --allow-empty && git log --format=%s
        python3 -m venv /tmp/v && /tmp/v/bin/pip install -q greet && ls /tmp/v/bin/greet"""
    assert session.output(script) == "hello from pip\nhello from npm\nfirst\n/tmp/v/bin/greet\n"
    assert (
        "could not create" not in session.run("python3 -v -c 'import http.server'")["stderr"]
    )  # No .pyc is written.
    assert session.run("python3 -c 'import django'")["exit_code"] == 1
    assert session.output(f"ls -d {sys.prefix}/pyvenv.cfg {stack.home.path} /etc/shadow; true") == ""
    offline = stack.api.session(template="base", offline=True).becomes("running")
    assert offline.output("ls /sys/class/net") == "lo\n"


@only_local
def test_two_sandboxes_each_have_their_own_port_3000(stack):
    sessions = [stack.session(public=True), stack.session(public=True)]
    for session in sessions:
        session.output(f"echo {session.id} >index.html; python3 -m http.server 3000 >/dev/null 2>&1 &")
    fetch = (
        "python3 -c 'import urllib.request as r; print(r.urlopen(\"http://localhost:3000\").read().decode())'"
    )
    for session in sessions:
        assert eventually(lambda session=session: session.output(fetch)).strip() == session.id
        assert stack.request(f"http://3000-{session.id}.localhost:{stack.port}").text.strip() == session.id


@only_local
@needs_egress
def test_no_sandbox_reaches_a_port_of_another_organization_or_of_kimo(stack, package_index):
    tenants = [
        stack.api.with_new_key(organization=stack.api.create("organizations", name=name)["id"])
        for name in "AB"
    ]
    for api in tenants:
        api.environment().becomes("active")
        api.instance({"ports": [{"port": 8000, "protocol": "tcp"}]}).becomes("Running")
    sandboxes = [api.session(template="base").becomes("running") for api in tenants]
    for number, sandbox in enumerate(sandboxes):
        sandbox.output(f"python3 -m http.server {3000 + number} >/dev/null 2>&1 &")
    listeners = set()
    for process in stack.processes():
        if process.is_running():
            sockets = psutil.net_connections("tcp4")
            listeners |= {
                each.laddr for each in sockets if each.pid == process.pid and each.status == "LISTEN"
            }
    assert (("127.0.0.1", stack.port) in listeners, len(listeners) >= 11) == (True, True)
    # Besides loopback, these are a pod's own address and what leads to the machine's loopback.
    addresses = [*{each.ip for each in listeners}, "192.0.0.130", "192.0.0.132"]
    for number, sandbox in enumerate(sandboxes):
        ports = [*{each.port for each in listeners}, 8000, 3001 - number, package_index.server_port]
        found = sandbox.output(["python3", "-c", SCAN], stdin=json.dumps([addresses, ports]))
        # Only the package index that the machine's own pip uses is reachable.
        assert found == f"[('192.0.0.132', {package_index.server_port})]\n"


@only_local
def test_the_ports_of_environments_are_not_taken_from_the_machines_range(stack):
    ports = [{"port": 8000 + each, "protocol": "tcp" if each % 2 else "http"} for each in range(16)]
    environments = [stack.environment({"ports": ports, "command": "sleep 100"}) for _ in range(3)]
    first, last = map(int, os.environ["KIMO_LOCAL_PORTS"].split("-"))
    for environment in environments:
        pod = eventually(
            lambda each=environment: next(p for p in stack.leftovers(each.id) if len(p.ports) == 17)
        )
        assert not [number for number in pod.ports.values() if first <= number <= last]
    assert len({stack.leftovers(each.id)[0].ip for each in environments}) == len(environments)


@only_local
@pytest.mark.parametrize("victim", ["helper.main", "crun"])
def test_an_environment_recovers_when_a_process_beside_its_container_is_killed(stack, victim):
    before = set(stack.processes())
    environment = stack.environment().becomes("active")
    boot = stack.request(environment).json()["boot"]
    started = [each for each in stack.node_process().children() if each not in before]
    (process,) = (each for each in started if victim in " ".join(each.cmdline()))
    descendants = [each for parent in started for each in (parent, *parent.children(recursive=True))]
    process.kill()
    eventually(lambda: stack.request(environment).json()["boot"] != boot)
    assert not [each for each in descendants if each.is_running() and "app.py" in each.cmdline()]
