"""Tests of the prober, which checks a new pod's readiness ahead of the kubelet and then defers to it."""

import socket
import struct
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import pytest

from environments.runtime import current
from environments.runtime.kubernetes import manifests, readiness_prober
from environments.runtime.kubernetes.status import read_pod
from environments.runtime.spec import Owner, PodPort, Probe
from kimo.core.db.ids import new_id
from tests.environments.runtime.test_contract import SERVER, spec
from tests.support.needs import on_kubernetes
from tests.support.waiting import eventually

WEB = (PodPort("web", 8000),)
CLUSTER_CONFIG = manifests.ClusterConfig("here", "kimo", "claim", "helper")
UNEXPIRED_PASS = f"0/then {2**40}"


def waiting_pod(early_pass="none", ports=WEB, age_s=0, **main):
    pod = manifests.pod(spec(Owner("test", "tst-1", ""), ports=ports, probe=Probe("web")), CLUSTER_CONFIG)
    began = (datetime.now(UTC) - timedelta(seconds=age_s)).isoformat()
    pod["metadata"] |= {"uid": new_id("uid"), "creationTimestamp": began}
    if manifests.EARLY_PASS in (annotations := pod["metadata"]["annotations"]):
        annotations[manifests.EARLY_PASS] = early_pass
    running = {"name": "main", "ready": False, "restartCount": 0, "state": {"running": {"startedAt": began}}}
    unready = {"type": "Ready", "status": "False", "lastTransitionTime": "then"}
    status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [unready]}
    return pod | {"status": status | {"containerStatuses": [running | main]}}


@contextmanager
def listening(serve):
    def accept():
        with suppress(OSError), server.accept()[0] as connection:
            serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield server.getsockname()[1]


def answering(answer):
    return lambda connection: (connection.recv(999), connection.sendall(answer))


def flood(connection):
    while True:
        connection.sendall(b"x" * 2**16)


def reset(connection):
    connection.recv(1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@on_kubernetes
def test_a_new_pod_serves_before_its_kubelet_probes_again_and_only_once_it_listens(runtime):
    late = ("sh", "-c", 'sleep 1; echo listening; exec "$@"', "-", *SERVER)
    pod_spec = spec(Owner("test", new_id("tst"), "prj-1"), *late, ports=WEB, probe=Probe("web", None, 300))
    with closing((workloads := current.workloads()).watch()) as notices:
        next(notices), workloads.create(pod_spec)
        pod = next(pod for _, notice in zip(range(15), notices) for pod in notice.pods if pod.serving)  # noqa: B905
    assert "listening" in workloads.logs(pod, 9)
    assert workloads.list(pod_spec.ref.owner.id)[0].serving
    # The kubelet's next probe is five minutes away, but the annotation makes it probe at once.
    find = partial(runtime.namespace.get, "pods", f"-lkimo.dev/owner={pod_spec.ref.owner.id}")
    assert find()[0]["metadata"]["annotations"][manifests.EARLY_PASS] != "none"
    eventually(lambda: find()[0]["status"]["containerStatuses"][0]["ready"])


def test_an_early_pass_counts_only_for_the_unready_period_that_it_names():
    assert read_pod(waiting_pod(UNEXPIRED_PASS)).serving
    superseded, with_service, gated = (waiting_pod(UNEXPIRED_PASS) for _ in range(3))
    superseded["status"]["conditions"][0]["lastTransitionTime"] = "later"
    with_service["status"]["containerStatuses"].append({"name": "service-db", "ready": False})
    gated["spec"]["readinessGates"] = [{"conditionType": "another's"}]
    others = [
        *map(waiting_pod, ["none", "0/then 5", "0/then nonsense"]),
        waiting_pod(UNEXPIRED_PASS, restartCount=1),
        waiting_pod(UNEXPIRED_PASS, state={"terminated": {"exitCode": 1}}),
        waiting_pod(UNEXPIRED_PASS, ports=(*WEB, PodPort("raw", 9000, public=True))),
    ]
    assert not any(read_pod(each).ready for each in (superseded, with_service, gated, *others))


@pytest.mark.parametrize(
    ("kind", "serve", "passes"),
    [
        ("httpGet", answering(b"HTTP/1.1 204 No Content\r\n\r\n"), True),
        ("httpGet", answering(b"HTTP/1.1 503 Not yet\r\n\r\n"), False),
        ("httpGet", answering(b"HTTP/1.1 302 Found\r\n\r\n"), False),
        ("httpGet", flood, False),
        ("httpGet", lambda _: time.sleep(5), False),
        ("tcpSocket", lambda connection: connection.recv(1), True),
        ("tcpSocket", flood, True),
        ("tcpSocket", reset, False),
    ],
)
def test_only_an_unambiguous_probe_response_passes(kind, serve, passes):
    with listening(serve) as port:
        assert readiness_prober.passes("127.0.0.1", {kind: {"port": port, "path": "/"}}) is passes


@pytest.fixture
def prober(monkeypatch):
    """Yield a one-thread prober whose checks all pass, and which records its writes in `annotations`."""
    for name, value in {"MAX_THREADS": 1, "MARGIN_S": -1, "passes": lambda *_: True}.items():
        monkeypatch.setattr(readiness_prober, name, value)
    annotations = []
    client = SimpleNamespace(
        merge_patch=lambda _, patch: annotations.extend(patch["metadata"]["annotations"].values())
    )
    with closing(readiness_prober.ReadinessProber(client, "pods")) as prober:
        prober.annotations = annotations
        yield prober


def wait_until_idle(prober):
    assert prober._slots.acquire(timeout=30)
    prober._slots.release()


def test_an_early_pass_that_the_kubelet_does_not_confirm_is_revoked_permanently(prober):
    prober.observe(waiting_pod(age_s=60)), wait_until_idle(prober)
    assert prober.annotations == []
    prober.observe(pod := waiting_pod()), wait_until_idle(prober)
    prober.observe(pod), wait_until_idle(prober)
    given, revoked = prober.annotations
    assert (float(given.split()[1]) > 0, revoked) == (True, "0/then -1")


def test_excess_pods_are_left_to_the_kubelet_and_a_confirmed_pass_frees_its_thread(prober, monkeypatch):
    monkeypatch.setattr(readiness_prober, "MARGIN_S", 600)
    prober.observe(first := waiting_pod()), prober.observe(waiting_pod())
    eventually(lambda: prober.annotations)
    first["status"]["containerStatuses"][0]["ready"] = True
    prober.observe(first), wait_until_idle(prober)
    assert len(prober.annotations) == 1
