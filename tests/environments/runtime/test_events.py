"""What a stalled pod says on Kubernetes."""

import json
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from environments.runtime import current
from environments.runtime.kubernetes import events
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import new_id
from tests.support.needs import on_kubernetes
from tests.support.runtimes import row_of

OWNER, VOLUME, STRANGER = new_id("ses"), new_id("vol"), new_id("ses")
UNBOUND = "0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims."


@pytest.fixture
def impatient(monkeypatch, stand_in):
    monkeypatch.setattr(events, "STALLED_AFTER", timedelta())


@contextmanager
def unmountable(runtime):
    aside = runtime.store.rename(runtime.store.with_name("aside"))
    runtime.store.touch()
    try:
        yield
    finally:
        runtime.store.unlink()
        aside.rename(runtime.store)


@on_kubernetes
def test_a_failed_mount_is_quoted_for_workloads_helpers_and_builds_until_it_passes(api, runtime, impatient):
    with unmountable(runtime):
        stalled = {api.session(): "running", api.environment(): "active", api.version(setup="true"): "ready"}
        for each in stalled:
            quote = "(FailedMount: MountVolume.SetUp failed for volume"
            runtime.reconcile_until(each, lambda each=each, quote=quote: quote in row_of(each).reason)
    for each, state in stalled.items():
        runtime.settle(each, state)


@on_kubernetes
def test_a_claim_that_is_not_provisioned_is_quoted(api, runtime, impatient, settings):
    settings.KUBERNETES = settings.KUBERNETES | {"volume_class": "missing"}
    current.workloads.cache_clear()
    volume = api.volume()
    quote = 'ProvisioningFailed: storageclass.storage.k8s.io "missing" not found'
    runtime.reconcile_until(volume, lambda: quote in volume["reason"])


@on_kubernetes
def test_an_instance_says_why_its_pod_is_not_replaced(api, runtime):
    instance, kubectl = runtime.settle(api.instance(), "Running"), runtime.namespace.kubectl
    kubectl("create", "quota", "none", "--hard=pods=0")
    try:
        kubectl("wait", "--for=jsonpath={.status.used.pods}", "quota/none")
        runtime.lose_pod(instance)
        runtime.reconcile_until(instance, lambda: "FailedCreate: " in instance["reason"])
        assert "exceeded quota" in instance["reason"]
    finally:
        kubectl("delete", "quota", "none")
    runtime.settle(instance, "Running")


def event(reason, second, message="Why", kind="Warning", field="lastTimestamp"):
    times = {"lastTimestamp": None, field: f"2020-01-01T00:00:{second:02}Z"}
    return {
        "metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"},
        "type": kind,
        "reason": reason,
        "message": message,
        **times,
    }


def explain(own=(), of_claim=(), *, age_s=60, node="node-1", status=None):
    """Return the sentence for a pending pod with these Events, and the number of calls that it took."""
    calls = []

    def list_objects(path, fieldSelector):
        calls.append(fieldSelector)
        if own is None:
            raise RuntimeUnavailable("Kubernetes answered 403")
        return {
            "items": json.loads(json.dumps(own if fieldSelector == "involvedObject.uid=uid" else of_claim))
        }

    created = (timezone.now() - timedelta(seconds=age_s)).isoformat()
    metadata = {"name": "pod", "namespace": "kimo", "uid": "uid", "creationTimestamp": created}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": f"kimo-{VOLUME}"}}]
    manifest = {
        "metadata": metadata | {"labels": {"kimo.dev/owner": OWNER}},
        "spec": {"containers": [{"name": "main"}], "volumes": volumes, "nodeName": node},
        "status": {"phase": "Pending"} | (status or {}),
    }
    pod = events.read_explained_pod(SimpleNamespace(list_objects=list_objects), manifest)
    return pod.describe_status(), len(calls)


def test_a_healthy_start_costs_no_call():
    warnings = [event("FailedMount", 1)]
    restoring = {"initContainerStatuses": [{"name": "prelude", "state": {"running": {}}}]}
    for healthy in ({"age_s": 3}, {"status": restoring}, {"status": {"phase": "Running"}}):
        assert explain(warnings, **healthy)[1] == 0
    assert explain(warnings) == ("The pod is not running (FailedMount: Why)", 1)


def test_only_the_newest_warning_that_still_holds_is_quoted():
    mount, sandbox = event("FailedMount", 5), event("FailedCreatePodSandBox", 9, field="eventTime")
    repeated = mount | {"series": {"lastObservedTime": "2020-01-01T00:00:20.500000Z"}}
    assert "FailedCreatePodSandBox" in explain([sandbox, mount])[0]
    assert "FailedMount" in explain([repeated, sandbox, event("Scheduled", 30, kind="Normal")])[0]
    for passed in ([mount, event("Pulling", 5, kind="Normal")], [event("FailedScheduling", 1)], [], None):
        assert explain(passed)[0] == "The pod is being set up"


def test_a_claim_is_asked_only_if_it_may_keep_the_pod_from_a_node():
    def unschedulable(message):
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        return {"node": "", "status": {"conditions": [condition]}}

    failed = [event("ProvisioningFailed", 1), event("ExternalProvisioning", 9, kind="Normal")]
    assert explain([], failed, **unschedulable(UNBOUND))[0].endswith(
        "(Unschedulable: ProvisioningFailed: Why)"
    )
    assert explain([], failed, node="")[0].endswith("(ProvisioningFailed: Why)")
    assert explain([], failed, **unschedulable("No cpu")) == (
        "No node can take the pod (Unschedulable: No cpu)",
        0,
    )


def test_another_tenants_pod_is_not_named():
    message = f"kimo-{VOLUME} of kimo-{OWNER} is already used by pod(s) kimo-{STRANGER}-files"
    said, _ = explain([event("FailedAttachVolume", 1, message)])
    assert said.endswith(f"{message.replace(STRANGER, '(hidden)')})")
