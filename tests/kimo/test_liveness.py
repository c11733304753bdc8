import math

import httpx

from kimo.core.observability import liveness
from tests.support.api import LOOPBACK_OPTIONS
from tests.support.waiting import free_port


def test_a_loop_is_alive_while_it_iterates_or_a_dependency_is_down(monkeypatch):
    monkeypatch.setattr(liveness, "_alive_at", -math.inf)
    outages = ["Redis is down"]
    with liveness.serve("127.0.0.1", port := free_port(), lambda: bool(outages)) as server:

        def is_alive():
            return httpx.get(f"http://127.0.0.1:{port}/healthz", **LOOPBACK_OPTIONS).is_success

        assert not is_alive()
        liveness.mark_alive()
        monkeypatch.setattr(liveness, "STUCK_AFTER_S", 0)
        assert is_alive()
        outages.clear()
        assert not is_alive()
        monkeypatch.setattr(liveness, "STUCK_AFTER_S", 3600)
        assert is_alive()
        server.shutdown()
