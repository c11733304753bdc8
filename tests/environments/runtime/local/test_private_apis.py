"""Tests of behaviour that relies on a dependency's internals, or on code written to avoid them."""

import asyncio
import json
import ssl

import psutil
import pytest

from environments.runtime.kubernetes.client import KubernetesClient
from environments.runtime.local import engine
from environments.runtime.workloads import ExecResult


def test_the_kubernetes_client_still_takes_kimos_tls_context(tmp_path):
    cluster = {"name": "a", "cluster": {"server": "https://127.0.0.1:1"}}
    context = {"name": "a", "context": {"cluster": "a"}}
    config = {"current-context": "a", "clusters": [cluster], "contexts": [context]}
    (tmp_path / "config").write_text(json.dumps(config))
    client = KubernetesClient(str(tmp_path / "config"))
    pool = client._api.rest_client.pool_manager.connection_from_url(
        "https://127.0.0.1:1"
    )  # This does no I/O.
    assert pool.conn_kw["ssl_context"] is client.tls_context()
    assert client.tls_context().verify_mode == ssl.CERT_REQUIRED


@pytest.mark.parametrize(
    ("script", "result"),
    [
        ("cat; echo error >&2", ExecResult(True, "line\nerror\n")),
        ("exit 3", ExecResult(False, "")),
        ("yes", None),
        ("sleep 5", None),
        ("exec >&- 2>&-; sleep 5", None),
        ("sleep 3 &", None),  # The pipe outlives the command.
    ],
)
def test_an_exec_leaves_no_pipe_open(monkeypatch, script, result):
    monkeypatch.setattr(engine, "EXEC_TIMEOUT_S", 1)

    async def run():
        before, pids = psutil.Process().num_fds(), set()
        assert await engine.run_exec(["sh", "-c", script], "line", pids) == result
        await asyncio.sleep(0.2)  # Transports close their pipes on a later pass of the loop.
        assert not pids
        assert psutil.Process().num_fds() <= before

    asyncio.run(run())
