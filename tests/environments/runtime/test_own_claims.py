"""Kubernetes with no shared claim, where each session has a claim of its own."""

import pytest
from django.utils import timezone

from environments.controller.pod_actions import delete_orphans
from environments.kinds.sandboxes.cleanup import delete_late_claims
from environments.pools.models import Spare
from environments.runs.disk_usage import measure_all
from environments.runtime import current
from environments.workloads.survey import list_folders
from tests.support.api import expect
from tests.support.cluster_tests import assume
from tests.support.needs import on_kubernetes
from tests.support.runtimes import reconcile_pools
from tests.support.waiting import eventually

pytestmark = [on_kubernetes, pytest.mark.usefixtures("no_shared_claim")]


@pytest.fixture
def no_shared_claim(runtime, settings):
    settings.KUBERNETES = settings.KUBERNETES | {"workspace_claim": ""}
    current.workloads.cache_clear()
    yield
    for workspace_id in claims():
        current.volumes().delete_workspace(workspace_id)


def claims():
    return set(current.volumes().list_workspaces())


def test_a_sessions_files_outlive_its_pod_and_its_claim_goes_with_them(api, runtime):
    assume(user_namespaces=True)
    session = runtime.session(api, name="kept")
    assert runtime.output(session, 'echo mine >note; echo "${PATH%%:*}"') == "/workspace/.local/bin\n"
    (pod,), (claim,) = (
        runtime.namespace.get(kind, f"-lkimo.dev/owner={session.id}") for kind in ("pods", "pvc")
    )
    mounted = [
        each["persistentVolumeClaim"]
        for each in pod["spec"]["volumes"]
        if "emptyDir" not in each and "downwardAPI" not in each
    ]
    assert mounted == [{"claimName": claim["metadata"]["name"]}]
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    assert claim["spec"]["resources"]["requests"] == {"storage": "288Mi"}  # The tier has 256.
    assert (list_folders().sessions, current.volumes().list()) == ({session.id}, set())

    runtime.lose_pod(session)
    runtime.settle(session, "failed")
    eventually(lambda: not claims())
    assert runtime.output(runtime.session(api, restart_of=session.id), "cat note") == "mine\n"

    current.volumes().create_workspace(session.id, 1)
    delete_late_claims("", "test")
    eventually(lambda: session.id not in claims())
    assert len(claims()) == 1


def test_a_session_past_its_disk_is_ended_though_its_claim_would_take_more(api, runtime, settings):
    settings.TIERS = [(0.5, 512, 64)]
    session = runtime.session(api)
    runtime.output(session, "head -c 70000000 /dev/zero >large")
    measure_all(timezone.now(), "test")
    assert runtime.settle(session, "stopped")["state_reason"] == "policy_violation"


def test_a_spare_is_claimed_with_its_claim_and_a_dropped_one_leaves_none(api, runtime):
    template = api.template(pool_size=2, command=[], ports=[])
    spares = runtime.fill_pools(2)
    assert claims() == spares
    session = runtime.session(api, template=template["name"])
    assert session.id in spares
    assert runtime.output(session, "ls") == "app.py\n"
    api.template(name=template["name"], pool_size=0)
    eventually(lambda: reconcile_pools() or claims() == {session.id}, 60)


def test_a_spare_with_no_row_keeps_its_claim_if_it_may_have_been_used(api, runtime):
    api.template(pool_size=1, command=[], ports=[])
    (spare_id,) = runtime.fill_pools(1)
    Spare.objects.all().delete()
    eventually(lambda: delete_orphans("session", spare_id) or not current.workloads().list(spare_id))
    assert claims() == {spare_id}


def test_a_spare_with_no_row_loses_its_claim_if_it_never_started(api, runtime, settings):
    settings.DEFAULT_IMAGE = "example.org/absent:1"
    api.template(pool_size=1, command=[], ports=[])
    eventually(lambda: reconcile_pools() or claims())
    (spare_id,) = claims()
    Spare.objects.all().delete()
    eventually(lambda: delete_orphans("session", spare_id) or not claims())


def test_instances_run_and_environments_are_refused_with_the_reason(api, runtime):
    instance = runtime.settle(api.instance(), "Running")
    refusals = [
        api.post("environments", json={"template": instance["template"]}),
        api.post("templates", json={"name": "a", "pool_size": 1, "pool_for": "environments"}),
    ]
    for response in refusals:
        assert "no shared claim" in expect(response, 400)["error"]["message"]
