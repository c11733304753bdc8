from unittest.mock import patch

from environments.controller import pod_actions
from environments.kinds.sandboxes.pods import session_spec
from environments.kinds.sandboxes.reconciler import _provision
from environments.runtime import current
from environments.volumes.models import Volume
from kimo.core.models import Counter
from tests.support.api import Session, expect, status_and_code
from tests.support.needs import on_kubernetes, on_local
from tests.support.runtimes import reconcile, row_of
from tests.support.waiting import eventually, later, run_concurrently

CONFLICT = (409, "invalid_state_transition")


def test_a_volume_is_attached_to_one_session_until_its_pod_is_gone(api, runtime):
    volume, template = api.volume(name="Data", size_gib=2), api.create("templates", name="plain")["name"]
    body = {"template": template, "volume_id": "data"}
    assert (
        status_and_code(api.post("sessions", json=body))
        == status_and_code(api.delete(volume.path))
        == CONFLICT
    )
    assert status_and_code(api.post("volumes", json={"name": "DATA"})) == (400, "invalid_request")
    assert runtime.settle(volume, "available").id == api.read("volumes/data")["id"]

    answers = run_concurrently(*[lambda: api.post("sessions", json=body)] * 6)
    assert sorted(answer.status_code for answer in answers) == [201] + [409] * 5
    winner = Session(api, *api.all("sessions"))
    assert winner.id in expect(api.delete(volume.path), 409)["error"]["message"]
    winner.delete(), reconcile(winner)

    session = runtime.session(api, **body, max_lifetime_s=100)
    with later(101):
        reconcile(session)
    assert (session["state"], volume["state"]) == ("expired", "attached")
    runtime.settle(session, "expired")
    assert current.volumes().list(volume.id) == {volume.id}

    volume.delete()
    assert runtime.settle(volume, "deleted").states() == [
        *("creating", "available", "attached", "available", "attached", "available", "deleting", "deleted")
    ]
    assert not current.volumes().list(volume.id)
    assert runtime.leftovers(volume.id) == api.all("volumes") == []
    api.volume(name="data")


def test_a_pod_that_is_made_after_its_session_has_ended_never_mounts_the_volume(api, runtime):
    volume, workloads = runtime.settle(api.volume(), "available"), current.workloads()
    session = api.session(volume_id=volume.id)
    spec = session_spec(row_of(session))
    workloads.create(spec)
    first, stale_row = eventually(lambda: (pod := runtime.pod(session)).gated and pod), row_of(session)
    session.delete(), runtime.settle(session, "failed")
    assert volume["state"] == "available"

    workloads.create(spec)
    late = eventually(lambda: (pod := runtime.pod(session)).gated and pod)
    workloads.ungate(first)
    _provision(stale_row, late, None, "test")
    assert (runtime.pod(session).gated, runtime.pod(session).node) == (True, "")
    runtime.reconcile_until(session, lambda: not runtime.leftovers(session.id))


@on_kubernetes
def test_a_claim_that_nothing_provisions_is_an_error_and_is_removed(api, runtime, settings):
    settings.KUBERNETES = settings.KUBERNETES | {"volume_class": "absent"}
    volume = api.volume(size_gib=3)
    runtime.reconcile_until(volume, lambda: "unbound" in volume["reason"])
    (claim,) = runtime.namespace.get("pvc", f"-lkimo.dev/owner={volume.id}")
    assert (claim["spec"]["resources"]["requests"], claim["spec"]["accessModes"]) == (
        {"storage": "3Gi"},
        ["ReadWriteOnce"],
    )
    with later(301):
        reconcile(volume)
    assert "not made in time" in runtime.settle(volume, "error")["reason"]
    assert not current.volumes().list(volume.id)


@on_local
def test_a_volume_larger_than_the_disk_is_an_error_and_can_be_deleted(api, runtime):
    volume = api.volume(name="data")
    Volume.objects.update(size_gib=2**30)  # This bypasses the API's limit, since a disk may exceed it.
    assert "disk has only" in runtime.settle(volume, "error")["reason"]
    successor = api.volume(name="data")
    volume.delete()
    assert runtime.settle(volume, "deleted").states() == ["creating", "error", "deleted"]
    assert [each["id"] for each in api.all("volumes")] == [successor.id]
    assert Counter.objects.get(name=row_of(volume).counter).used == 1


@on_kubernetes
def test_a_trial_pod_on_a_dead_node_is_force_deleted_and_recreated(api, runtime, stand_in, settings):
    settings.FORCE_DELETE_AFTER_S = 1
    with stand_in.with_node("doomed", start_delay_s=600):
        stand_in.kubectl("cordon", "node-1")
        volume = api.volume()
        runtime.reconcile_until(volume, lambda: runtime.pod(volume, "trial").node)
        stand_in.kill("doomed")
        stand_in.kubectl("cordon", "doomed"), stand_in.kubectl("uncordon", "node-1")
        current.workloads().delete(runtime.pod(volume, "trial"))
        runtime.settle(volume, "available")


@on_kubernetes
def test_a_volume_keeps_nothing_of_a_helper_pod_that_was_lost_after_its_success(api, runtime):
    volume = api.volume()
    with patch.object(pod_actions, "delete_and_release"):  # As if the process were killed just before it.
        runtime.reconcile_until(volume, lambda: volume["state"] == "available")
    (helper,) = current.workloads().list(volume.id)
    runtime.lose_pod(volume, helper.ref.role)

    runtime.settle(volume, "available")
    assert runtime.leftovers(volume.id) == []
