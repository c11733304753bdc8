"""Runs a mixed load on two replicas of each process, with faults in an order that a seed determines."""

import os
from contextlib import closing

import pytest

from tests.faults.backends import KubernetesBackend, LocalBackend
from tests.faults.run import FULL, SHORT, FaultRun
from tests.support.balancer import Balancer
from tests.support.cluster_tests import wait_for_results
from tests.support.fleet import KIMO, Fleet, ProcessSpec

SEED = int(os.environ.get("KIMO_TEST_SEED", 1))
COUNT = int(os.environ.get("KIMO_TEST_FAULTS", 0))
PROCESSES = ("web", "gateway", "worker", "courier", "porter", "beat", "watcher")

pytestmark = pytest.mark.timeout(600 + 30 * COUNT)


def start(fleet, settings, on_node):
    # The sweep never runs, so it cannot hide a failure to recover.
    settings = fleet.settings | {"KIMO_SWEEP_S": "1h", "KIMO_TIERS": "0.1:512:256"} | settings
    fleet.run(ProcessSpec("setup", [*KIMO, "manage", "setup"], settings))
    fleet.start(
        ProcessSpec(on_node, [*KIMO, "serve", on_node], settings, replicas=1 if on_node == "node" else 2),
        *(ProcessSpec(name, [*KIMO, "serve", name], settings) for name in PROCESSES),
    )


@pytest.fixture
def local_backend(tmp_path):
    with Fleet(tmp_path) as fleet:
        ports = {"KIMO_LOCAL_PORTS": os.environ["KIMO_LOCAL_PORTS"]}
        start(fleet, {"KIMO_HOME": str(fleet.home.path), **ports}, "node")
        yield LocalBackend(fleet)


@pytest.fixture
def kubernetes_backend(stand_in, tmp_path):
    namespace = stand_in.namespace()
    port = int(namespace.server["server"].rpartition(":")[2])
    with closing(Balancer(port)) as api_server, Fleet(tmp_path) as fleet:
        fleet.namespace, fleet.api_server = namespace, api_server
        server = namespace.server | {"server": f"https://127.0.0.1:{api_server.port}"}
        settings = namespace.settings() | {
            "KUBECONFIG": str(namespace.write_kubeconfig("faults", server)),
            "KIMO_OBJECTS": str(tmp_path / "objects"),
            "KIMO_FORCE_DELETE_AFTER_S": "2",
            "KIMO_EVICT_AFTER_S": "1",
        }
        start(fleet, settings, "meter")
        wait_for_results(fleet)  # The next run is an hour away, so its pods are never taken for a leak.
        yield KubernetesBackend(fleet)
    namespace.delete()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["local", "kubernetes"])
def test_nothing_is_stuck_leaked_or_overcharged_after_faults(request, where):
    backend = request.getfixturevalue(f"{where}_backend")
    run = FaultRun(backend.fleet, backend, SEED, FULL if COUNT else SHORT)
    run.execute(COUNT)
    assert not run.violations, "\n".join(run.history)
