"""No request, right or wrong, gets a 500 or an answer that the OpenAPI document does not describe."""

import os

import pytest
from hypothesis.internal.conjecture import providers

from environments.runs import connections
from environments.runtime import current
from environments.volumes import files as volume_files
from kimo.core.api import views
from tests.support.fuzz import Fuzzer
from tests.support.needs import on_local

NEVER_FOUND = {"GET /api/v1/templates/{id}/sbom"}  # An SBOM needs an image and a scanner.
# A success would end the fuzzer's own key or tenant. Each answers as its GET does.
NEVER_DONE = {"POST /api/v1/me:revoke", "DELETE /api/v1/organizations/{id}", "DELETE /api/v1/projects/{id}"}


@pytest.mark.slow
@on_local
def test_every_response_matches_the_schema(tenant_of, staff, runtime, monkeypatch):
    for module in (views, connections, volume_files):  # No worker runs, so no wait would end early.
        monkeypatch.setattr(module, "MAX_WAIT_S", 0.01)
    # Hypothesis mixes in the literals of whichever modules are loaded, and so would differ from run to run.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    fuzzer = Fuzzer(
        tenant_of(staff),
        seed=os.environ.get("KIMO_TEST_SEED", "1"),
        examples=int(os.environ.get("KIMO_TEST_EXAMPLES", 2)),
    )
    try:
        fuzzer.run()
    finally:
        for host in current.nodes().list(runtime.node_name):
            current.nodes().cordon(host, cordoned=False)
    assert not fuzzer.faults, "\n\n".join(f"{where} {fault}" for where, fault in fuzzer.faults.items())
    unreached = {label for label, statuses in fuzzer.statuses.items() if statuses[0] not in (200, 201, 409)}
    assert unreached == NEVER_FOUND | NEVER_DONE
