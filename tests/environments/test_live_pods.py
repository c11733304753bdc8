"""An address is a workload's only while that workload's pod is the newest live pod to report it."""

from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from environments.controller.live_pods import LivePods
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import Owner, PodRef
from environments.runtime.workloads import PodEvent

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def pod(owner_id, age_s=0, **fields):
    fields = {"ip": "10.0.0.5", "ports": {"web": 80}, "created_at": NOW - timedelta(seconds=age_s)} | fields
    return Pod(ref=PodRef(Owner("environment", owner_id, "prj-a")), uid=owner_id, **fields)


OWN = pod("own", age_s=60)


@pytest.mark.parametrize(
    ("event", "is_known"),
    [
        pytest.param(PodEvent(), True, id="a keep-alive"),
        pytest.param(PodEvent([replace(OWN, restarts=1)]), True, id="its command restarts"),
        pytest.param(PodEvent([replace(OWN, terminating_since=NOW)]), False, id="it is deleted"),
        pytest.param(PodEvent([replace(OWN, phase=Phase.FAILED)]), False, id="it fails"),
        pytest.param(PodEvent([replace(OWN, ip="10.0.0.6")]), False, id="it gets another address"),
        pytest.param(PodEvent([], is_resync=True), False, id="it went during a gap in the watch"),
        pytest.param(PodEvent([pod("new", ports={"db": 5432})]), False, id="a newer pod reports its IP"),
        pytest.param(PodEvent([pod("old", age_s=600)]), True, id="a dead node's pod reports its IP"),
        pytest.param(PodEvent([pod("new", terminating_since=NOW)]), True, id="a deleted pod reports its IP"),
        pytest.param(PodEvent([pod("new", ports={"web": 81}, shares_ip=True)]), True, id="other local ports"),
    ],
)
def test_an_event_decides_whether_an_address_is_still_its_owners(event, is_known):
    live_pods = LivePods()
    live_pods.record(PodEvent([OWN], is_resync=True))
    live_pods.record(event)

    assert live_pods.is_known(OWN.address) == is_known
