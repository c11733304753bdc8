import os

import pytest

from kimo.stack import programs
from tests.cluster.real_node import HOST
from tests.support import cluster_tests
from tests.support.stack import Stack

# The first two are the smallest default tiers. The third has little disk, so that filling it is quick.
TIERS = "0.5:512:2048, 1:2048:4096, 1:512:64"


def pytest_runtest_logreport(report):
    """Print a failure at once, since the run's summary may be half an hour away."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(scope="session")
def kubernetes_stack(cluster, tmp_path_factory):
    """Yield a `kimo up` on the real node, with default settings but for the tiers and the registries."""
    namespace = cluster.namespace()
    settings = namespace.settings() | {"KIMO_TIERS": TIERS, "KIMO_ISOLATION": ""}
    (tools := tmp_path_factory.mktemp("tools")).joinpath("skopeo").symlink_to(programs.container_tools()[2])
    settings["PATH"] = f"{tools}:{os.environ['PATH']}"
    settings["KIMO_SOURCE_REGISTRIES"] = f"http://{HOST}:5001/listed"
    with Stack(tmp_path_factory.mktemp("home"), **settings) as stack:
        stack.namespace = namespace
        cluster_tests.wait_for_results(stack)
        for demo in stack.api.all("environments"):  # The node has two slow processors.
            stack.api.delete(f"environments/{demo['id']}")
        yield stack
    namespace.delete()
