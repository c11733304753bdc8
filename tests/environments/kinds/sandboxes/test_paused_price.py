"""Tests that a paused session costs the paused price only while its CPU limit is known to hold."""

import pytest

from billing import meters
from billing.models import BillingInterval
from environments.runtime import current
from environments.runtime.kubernetes.cpu_limit import explain_freeze_problem
from tests.support.needs import on_kubernetes
from tests.support.runtimes import reconcile

RUNNING = meters.get_compute_meter(1, "session")


def container(name, cpu="10m", **fields):
    return {"name": name, "resources": {"limits": {"cpu": cpu}}, **fields}


def resizing(kind, **cause):
    return {"conditions": [{"type": kind, "status": "True", **cause}]}


BOTH = [container("main"), container("service-db")]
ONE = [container("main"), container("service-db", "1")]
INIT = {"initContainers": [container("seed", "1")]}
SANDBOX = {"runtimeClassName": "gvisor"}
DEBUGGED = {"ephemeralContainerStatuses": [{"name": "debug", "state": {"running": {}}}]}
CASES = {
    "limited": ({}, {}, ""),
    "init-container-alone": (INIT, {}, ""),
    "sandbox-alone": (SANDBOX, {}, ""),
    "not-asked-of-one": ({"containers": ONE}, {}, "service-db has not been lowered"),
    "injected-sidecar": ({"initContainers": [container("mesh", "1", restartPolicy="Always")]}, {}, "mesh"),
    "not-done-for-one": ({}, {"containerStatuses": ONE}, "not lowered its CPU limit yet"),
    "no-status": ({}, {"containerStatuses": [{"name": "main"}, {"name": "service-db"}]}, "not lowered"),
    "infeasible": (
        {},
        {"containerStatuses": ONE}
        | resizing("PodResizePending", reason="Infeasible", message="Static policy"),
        "(Infeasible: Static policy)",
    ),
    "sandbox-with-init-container": (SANDBOX | INIT, {}, "init container"),
    "debugged-with-init-container": (INIT, DEBUGGED, "init container"),
    "sandbox-with-overhead": (SANDBOX | {"overhead": {"cpu": "250m"}}, {}, "overhead"),
    "sandbox-half-resized": (SANDBOX, resizing("PodResizeInProgress", reason="Error"), "(Error)"),
}


@pytest.mark.parametrize(("spec", "status", "words"), CASES.values(), ids=CASES)
def test_a_limit_holds_only_if_the_status_shows_it_for_all_that_can_run(spec, status, words):
    pod = {"spec": {"containers": BOTH} | spec, "status": {"containerStatuses": BOTH} | status}

    problem = explain_freeze_problem(pod)

    assert (words in problem, bool(problem)) == (True, bool(words))


def meter_of(session):
    return BillingInterval.objects.get(subject=session.id, ended_at=None).meter


def test_the_price_falls_once_the_pod_is_frozen_and_a_freeze_that_is_undone_is_made_again(api, runtime):
    session = runtime.session(api)

    session.do("pause")
    runtime.reconcile_until(session, lambda: meter_of(session) == meters.PAUSED)
    assert session["state_detail"] == "Paused on request"

    current.workloads().thaw(runtime.pod(session), 0.1)
    runtime.reconcile_until(session, lambda: (pod := runtime.pod(session)).frozen and not pod.freeze_problem)


@on_kubernetes
def test_a_refused_resize_costs_the_running_price_until_it_is_allowed(api, runtime):
    session, limits = runtime.session(api), [{"type": "Container", "min": {"cpu": "50m"}}]
    minimum = {
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": {"name": "least"},
        "spec": {"limits": limits},
    }

    with runtime.namespace.applied(minimum):
        session.do("pause"), reconcile(session)
        assert (session["state"], meter_of(session)) == ("paused", RUNNING)
        assert "refused to lower its CPU limit, so it is charged at the running" in session["state_detail"]

    runtime.reconcile_until(session, lambda: meter_of(session) == meters.PAUSED)


@on_kubernetes
def test_a_sandboxed_session_that_began_with_files_costs_the_running_price(api, runtime, settings, stand_in):
    name = runtime.namespace.name
    sandbox = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": name},
        "handler": "runsc",
    }
    settings.KUBERNETES = settings.KUBERNETES | {"runtime_class": name}
    current.workloads.cache_clear()

    with runtime.namespace.applied(sandbox):
        session = runtime.session(api, {"files": {"a.txt": "a"}})
        session.do("pause")
        runtime.reconcile_until(session, lambda: "init container" in session["state_detail"])

    assert (session["state"], meter_of(session)) == ("paused", RUNNING)
