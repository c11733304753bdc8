"""Tests of what a pod can reach. The node and all servers are in two network namespaces with no route out."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from environments.runtime.spec import BUILTIN_IMAGE, Limits, Owner, PodRef, PodSpec
from kimo.core.db.ids import new_id
from kimo.stack import programs
from kimo.stack.home import Home
from tests.environments.runtime.local import egress_servers
from tests.support.egress import check_outcomes
from tests.support.namespaces import namespace
from tests.support.needs import need
from tests.support.runtimes import LocalRuntime
from tests.support.waiting import ROOT, eventually

pytestmark = pytest.mark.xdist_group("egress")

PUBLIC, PUBLIC_6, OTHER_PUBLIC = "203.0.113.10", "2001:db8:1::10", "198.51.100.10"
PRIVATE, PRIVATE_6, LINK_LOCAL = "192.168.7.7", "fd12::7", "169.254.7.7"
MACHINE, MACHINE_6 = "203.0.113.2", "2001:db8::2"  # These are public, as on a rented server.
REMOTE = [
    PUBLIC,
    OTHER_PUBLIC,
    PRIVATE,
    LINK_LOCAL,
    egress_servers.INDEX,
    egress_servers.NAME_SERVER,
]
# The last four are the addresses of the machine, the router and the gateway in a pod's own network.
TARGETS = [
    *REMOTE,
    PUBLIC_6,
    PRIVATE_6,
    MACHINE,
    MACHINE_6,
    "127.0.0.1",
    *(f"192.0.0.{n}" for n in range(131, 135)),
]
# The probe also binds its socket to the interface, which bypasses the pod's own routing table.
PROBE = """import json, socket, sys
from concurrent.futures import ThreadPoolExecutor

def reaches(address, kind, bound):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind) as probe:
        try:
            probe.settimeout(3)
            bound and probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
            probe.connect((address, 8080))
            probe.send(b"GET / HTTP/1.0\\r\\n\\r\\n")
            return bool(probe.recv(1))
        except OSError:
            return False

def resolves():
    try:
        return socket.gethostbyname("site.test")
    except OSError:
        return None

trials = [(a, k, b) for a in sys.argv[1:] for k in (socket.SOCK_STREAM, socket.SOCK_DGRAM) for b in (0, 1)]
with ThreadPoolExecutor(len(trials) + 1) as threads:
    name = threads.submit(resolves)
    results = list(threads.map(reaches, *zip(*trials)))
print(json.dumps([sorted({a for (a, _, _), ok in zip(trials, results) if ok}), name.result()]))
"""


@contextmanager
def serving(enter, folder, *addresses):
    command = [*enter, sys.executable, "-m", egress_servers.__name__, folder, *addresses]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            yield
        finally:
            server.kill()


@pytest.fixture(scope="module")
def closed_network(tmp_path_factory, isolation):
    """Build the isolated network, and yield a function that starts a node on its machine."""
    need(os.geteuid() == 0 and shutil.which("ip"), "It needs root, and ip")
    need(not (isolation.problem or isolation.egress_problem), isolation.summary)
    folder = tmp_path_factory.mktemp("egress")
    (folder / "resolv.conf").write_text(f"nameserver {egress_servers.NAME_SERVER}\n")
    with ExitStack() as running:
        machine, world = (running.enter_context(namespace("--net", "--mount")) for _ in range(2))
        machine.run(f"""mount --bind {folder}/resolv.conf /etc/resolv.conf; ip link set lo up
            ip link add uplink type veth peer name downlink netns {world.pid}; ip link set uplink up
            ip address add {MACHINE}/30 dev uplink; ip address add {MACHINE_6}/64 dev uplink nodad
            ip route add default via 203.0.113.1; ip route add default via 2001:db8::1""")
        world.run(f"""ip link set lo up; ip link set downlink up
            ip address add 203.0.113.1/30 dev downlink; ip address add 2001:db8::1/64 dev downlink nodad
            for each in {" ".join([*REMOTE, PUBLIC_6, PRIVATE_6])}; do ip address add $each dev lo; done""")
        running.enter_context(serving(world.enter, folder, *REMOTE))
        running.enter_context(serving(machine.enter, folder, "127.0.0.1", MACHINE))

        def start(name, **settings):
            node = start.nodes[name] = LocalRuntime(Home(folder / name), machine.enter, **settings)
            return running.enter_context(closing(node)).workloads

        start.machine, start.folder, start.nodes = machine, folder, {}
        yield start


@pytest.fixture(scope="module")
def node(closed_network):
    (closed_network.folder / "pip.conf").write_text(
        f"[global]\nindex-url = http://ci:operators-token@mirror.test:{egress_servers.INDEX_PORT}/simple\n"
        "trusted-host = mirror.test\n"
    )
    registry = f"http://{egress_servers.INDEX}:{egress_servers.INDEX_PORT}/npm/"
    return closed_network(
        "home", PIP_CONFIG_FILE=str(closed_network.folder / "pip.conf"), NPM_CONFIG_REGISTRY=registry
    )


def run(node, *command, **fields):
    """Run a pod to completion, and return the pod and its output."""
    ref, limits = PodRef(Owner("test", new_id("tst"), "")), Limits(0.1, 512, 256)
    node.create(
        PodSpec(
            ref=ref, image=BUILTIN_IMAGE, command=command, limits=limits, scratch={}, restart=False, **fields
        )
    )
    pod = eventually(lambda: next(pod for pod in node.list(ref.owner.id) if pod.ended), 90)
    output = node.logs(pod, 1000)
    node.delete(pod)
    assert pod.exit_code == 0, output
    return pod, output


def test_the_probe_reaches_every_server_from_the_machine_itself(closed_network):
    command = [*closed_network.machine.enter, sys.executable, "-c", PROBE, *TARGETS[:-4]]
    assert json.loads(subprocess.check_output(command)) == [sorted(TARGETS[:-4]), PUBLIC]


@pytest.mark.parametrize(
    ("egress", "extra_egress", "reached", "resolved"),
    [
        (False, (), [], None),
        (True, (), [PUBLIC, PUBLIC_6, OTHER_PUBLIC], PUBLIC),
        (True, ("192.168.0.0/16",), [PUBLIC, PUBLIC_6, OTHER_PUBLIC, PRIVATE], PUBLIC),
        (("203.0.113.0/24", "192.168.7.0/24", "fd12::/64"), (), [PUBLIC, PRIVATE, PRIVATE_6], None),
        (("!198.51.100.0/24", "*"), (), [PUBLIC, PUBLIC_6], PUBLIC),
        (("0.0.0.0/0", "::/0"), (), {*REMOTE, PUBLIC_6, PRIVATE_6} - {LINK_LOCAL}, None),
    ],
    ids=["none", "true", "build", "list", "except", "everything"],
)
def test_a_pod_reaches_what_its_egress_names_and_never_the_machine(
    node, egress, extra_egress, reached, resolved
):
    _, output = run(node, "python3", "-c", PROBE, *TARGETS, egress=egress, extra_egress=extra_egress)
    assert json.loads(output) == [sorted(reached), resolved]


def test_pods_inherit_the_machines_package_mirrors_and_ca_certificates(node):
    script = """pip install -q greet && npm install -g --silent greet-js && greet && greet-js && env
        grep -c BEGIN "$SSL_CERT_FILE" """
    _, output = run(node, "sh", "-ec", script, egress=True)
    assert ("hello from pip\nhello from npm\n" in output, "operators-token" in output) == (True, False)
    assert int(output.split()[-1]) >= ssl.create_default_context().cert_store_stats()["x509"] > 0


@contextmanager
def idle_pod(node, **fields):
    """Yield a running pod, and a function that returns the output of a shell command in it."""
    ref, limits = PodRef(Owner("test", new_id("tst"), "")), Limits(0.1, 512, 256)
    idle = {"command": ("sleep", "600"), "scratch": {}, "allows_exec": True, "restart": False}
    node.create(PodSpec(ref=ref, image=BUILTIN_IMAGE, limits=limits, **idle, **fields))
    pod = eventually(lambda: next(pod for pod in node.list(ref.owner.id) if pod.ready), 90)
    try:
        yield pod, lambda script: node.execute(pod, ["sh", "-c", script], "").output
    finally:
        node.delete(pod, force=True)


def test_a_pod_reaches_the_listed_names_and_no_others(closed_network, node):
    names = ("*.wild.test", "site.test", "intranet.test", "intranet.corp.test", "linklocal.corp.test")
    names += ("machine.corp.test", "other.test", "198.51.100.0/24")
    with idle_pod(node, egress=names, private_names=("*.corp.test",)) as (pod, shell):
        check_outcomes(
            shell,
            {
                "get:site.test": "hello site.test",
                "tls:site.test": "hello site.test",
                "tls:site.a.wild.test": "hello site.a.wild.test",
                "get:intranet.corp.test": "hello intranet.corp.test",
                "dns:other.test": OTHER_PUBLIC,  # It has this CIDR too, and so needs no filter.
                "dns:secret.test": "unknown",
                "dns:wild.test": "unknown",
                "get:intranet.test": "unknown",
                "get:linklocal.corp.test": "unknown",
                "get:machine.corp.test": "unknown",
                "get:site.test:hidden.test": 403,
                "get:site.test:intranet.test": 403,
                "get:site.test:site.test:second.test": "cut",
                "tls:site.test:hidden.test": "cut",
                f"tcp:{PUBLIC}:80": "cut",
                "tcp:site.test:8080": "cut",
            },
        )
        refused = set()
        expected = {(name, 53, "not_allowed") for name in ("secret.test", "wild.test")}
        expected |= {(f"{name}.corp.test", 53, "private_address") for name in ("linklocal", "machine")}
        expected |= {("intranet.test", port, "private_address") for port in (53, 80)}
        expected |= {("hidden.test", port, "not_allowed") for port in (80, 443)}
        expected |= {("second.test", 80, "not_allowed")}
        for _, batch in zip(range(30), node.take_refusals(), strict=False):
            refused |= {
                (each.name, each.port, each.reason) for each in batch if each.owner_id == pod.ref.owner.id
            }
            if refused >= expected:
                break
        assert refused == expected
    asked = set((closed_network.folder / egress_servers.QUERY_LOG).read_text().split())
    assert ("site" in asked, asked & {"secret", "wild", "hidden", "second"}) == (True, set())


def test_a_running_pods_egress_is_replaced_and_its_connections_are_cut(node):
    hold = """import http.client, os, time
connection = http.client.HTTPConnection("site.test", timeout=3)
try:
    while True:
        connection.request("GET", "/"), connection.getresponse().read(), open("held", "w"), time.sleep(0.1)
except OSError:
    os.rename("held", "cut")"""
    site, other = "hello site.test", "hello other.test"
    with idle_pod(node, egress=False, egress_limit=True) as (pod, shell):
        check_outcomes(shell, {"get:site.test": "unknown", f"tcp:{PUBLIC}:80": "cut"})
        for before, after in [(("site.test",), ("other.test",)), (True, ("other.test",))]:
            node.set_egress(pod, before)
            shell(f"rm -f cut; python3 -c '{hold}' >/dev/null 2>&1 &")
            eventually(lambda: "held" in shell("ls").split())
            node.set_egress(pod, after)
            eventually(lambda: "cut" in shell("ls").split())
            check_outcomes(shell, {"get:site.test": "unknown", "get:other.test": other})
        assert node.list(pod.ref.owner.id)[0].egress == ("other.test",)

        node.set_egress(pod, ("*", "other.test", f"!{OTHER_PUBLIC}/32"))
        check_outcomes(shell, {"tls:site.test": site, "dns:site.test": PUBLIC, "get:other.test": "unknown"})


def test_a_filter_that_is_killed_starts_again_with_the_latest_names(closed_network, node):
    def filters():
        family = closed_network.nodes["home"].descendants()
        return {each for each in family if "filter_main" in " ".join(each.cmdline())}

    eventually(lambda: not node.list())
    with idle_pod(node, egress=("other.test",), egress_limit=True) as (pod, shell):
        node.set_egress(pod, ("site.test",))
        (first,) = filters()
        first.kill()
        check_outcomes(shell, {"get:site.test": "hello site.test", "get:other.test": "unknown"})
        (second,) = filters()
    assert psutil.wait_procs([second], 30)[1] == []


def test_the_name_of_a_public_index_opens_the_machines_mirror_of_it_alone(closed_network, node):
    install = "pip install -q greet && greet"
    with idle_pod(node, egress=("pypi.org",)) as (_, shell):
        assert shell(install) == "hello from pip\n"
    # These two are sites of one private server, which only the filter can tell apart.
    (config := closed_network.folder / "pip-80.conf").write_text(
        "[global]\nindex-url = http://mirror.test/simple\ntrusted-host = mirror.test\n"
    )
    other_node = closed_network(
        "port-80", PIP_CONFIG_FILE=str(config), NPM_CONFIG_REGISTRY="http://npm.test/npm/"
    )
    with idle_pod(other_node, egress=("pypi.org",)) as (_, shell):
        assert shell(install) == "hello from pip\n"
        check_outcomes(shell, {"get:npm.test": 403, f"tcp:{egress_servers.INDEX}:3141": "cut"})


def test_a_pod_starts_with_a_warning_if_egress_is_unavailable(closed_network, tmp_path):
    real = programs.container_tools()[1]
    # Simulate a machine where /dev/net/tun is missing, or only root may open it.
    hide = '/bin/mount -t tmpfs none /dev/net; exec "$@"'
    script = f"""#!/bin/sh\nexec /usr/bin/unshare -m /bin/sh -c '{hide}' - {real} "$@" """
    (tmp_path / "pasta").write_text(script), (tmp_path / "pasta").chmod(0o755)
    node = closed_network("no-tun", PATH=f"{tmp_path}:{os.environ['PATH']}")
    pod, output = run(node, "python3", "-c", PROBE, PUBLIC, egress=True)
    warning, result = output.splitlines()
    assert (warning, json.loads(result)) == (f"kimo: {pod.warning}", [[], None])
    assert "no way out to the network, because pasta failed" in pod.warning
    assert "/dev/net/tun" in node.isolation().summary
