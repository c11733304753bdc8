"""Who may run on a cluster that enforces no NetworkPolicies, or is not yet known to."""

import httpx
import pytest
from django.db.models.functions import Now

from environments.catalog.models import Template
from environments.pools.models import Spare
from environments.runtime import current
from projects.models import Organization
from tests.support.api import expect, status_and_code
from tests.support.cluster_tests import assume
from tests.support.console import logged_in_client
from tests.support.ctfd import Plugin, status_and_grpc_code
from tests.support.needs import on_kubernetes
from tests.support.runtimes import reconcile, reconcile_pools, row_of
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files

pytestmark = on_kubernetes
REFUSED = (403, "isolation_required")


@pytest.fixture
def tenant(other_org_api, runtime, settings):
    settings.ISOLATION_IS_OPTIONAL = False
    return other_org_api


def main_pods():
    return [pod for pod in current.workloads().list(builders=True) if pod.ref.role in ("main", "setup")]


def test_only_the_operator_starts_anything_unless_isolation_is_optional(api, tenant, settings):
    asleep = tenant.environment()
    asleep.do("suspend")
    template = tenant.template(max_ttl="1h")["name"]
    plugin = Plugin(tenant.with_new_key(project="default", only="instances"))
    expect(plugin.add(1, template, timeout="600s"), 200)
    assume(enforces_policies=False)

    bodies = {"environments": {}, "sessions": {}, "instances": {"team": "alpha"}}
    for collection, body in bodies.items():
        response = tenant.post(collection, json={"template": template, **body})
        assert status_and_code(response) == REFUSED
        assert "KIMO_ISOLATION=optional" in response.text
        api.create(collection, template=api.template()["name"], **body)
    assert status_and_code(tenant.post(f"{asleep.path}:wake")) == REFUSED
    assert asleep["status"] == "suspended"
    assert status_and_grpc_code(plugin.launch(1, "alpha"), "does not enforce NetworkPolicies")[0] == 403
    with httpx.Client(transport=tenant.custom_transport, headers={"X-API-Key": tenant.key}) as e2b:
        response = e2b.post("http://localhost/e2b/v2/sandboxes", json={"templateID": template})
    assert (response.status_code, "does not enforce NetworkPolicies" in response.text) == (403, True)
    assert "Only the operator's own organization" in api.template()["notice"]

    settings.ISOLATION_IS_OPTIONAL = True
    assume(enforces_policies=False)
    assert asleep.do("wake")["status"] == "starting"
    notice = tenant.template()["notice"]
    assert "Workloads can reach each other" in notice
    assert "Only the operator" not in notice


def test_deleting_the_operators_organization_promotes_no_tenant(organization, tenant):
    assume(enforces_policies=False)
    Organization.objects.filter(pk=organization.pk).update(delete_at=Now(), deleted_at=Now())
    assert status_and_code(tenant.post("sessions", json={"template": "base"})) == REFUSED


def test_the_console_warns_staff_and_halted_tenants(organization, tenant):
    other = Organization.objects.exclude(pk=organization.pk).get()
    people = logged_in_client(organization), logged_in_client(other), logged_in_client(is_staff=True)

    def are_warned():
        return ["does not enforce NetworkPolicies" in each.get("/admin/").text for each in people]

    assert are_warned() == [False, False, False]
    assume(enforces_policies=False)
    assert are_warned() == [False, True, True]


def test_a_tenant_waits_for_the_first_result_and_the_operator_does_not(api, tenant, runtime):
    assume(enforces_policies=None)
    waiting = {tenant.session(): "running", tenant.environment(): "active", tenant.instance(): "Running"}
    build = tenant.version(setup="true")
    tenant.template(pool_size=1)
    for each in (*waiting, build):
        runtime.reconcile_until(each, lambda each=each: "still testing whether" in row_of(each).reason)
    reconcile_pools()
    assert main_pods() == []
    runtime.session(api)

    assume(enforces_policies=True)
    for each, state in (*waiting.items(), (build, "ready")):
        runtime.settle(each, state)


def test_a_tenants_work_is_stopped_and_its_files_are_kept(api, tenant, runtime, sweep):
    session, own = runtime.session(tenant), runtime.session(api)
    runtime.output(session, "echo mine > work")
    environment = runtime.settle(tenant.environment(), "active")
    instance = runtime.settle(tenant.instance(), "Running")
    tenant.template(pool_size=1)
    runtime.fill_pools(1)
    build = tenant.version(setup="true")

    assume(enforces_policies=False)
    sweep()
    assert Spare.objects.get().state == "dropped"
    assert (environment["status"], instance["phase"]) == ("suspended", "Failed")
    assert "does not enforce NetworkPolicies" in environment["reason"]
    runtime.settle(session, "stopped")
    assert session["state_reason"] == "operator_terminated"
    assert final_snapshot_files(session) == {"work": b"mine\n"}
    reconcile(build)
    assert build["state"] == Template.State.FAILED
    assert "KIMO_ISOLATION=optional" in build["reason"]
    eventually(lambda: reconcile_pools() or [pod.ref.owner.id for pod in main_pods()] == [own.id])

    assert runtime.revisions(environment) in (["1"], None)
    environment.delete()
    runtime.settle(environment, "deleted")
    assert not runtime.revisions(environment)


@pytest.mark.parametrize("is_optional", [False, True])
def test_no_session_pretends_to_be_offline(api, runtime, settings, is_optional):
    settings.ISOLATION_IS_OPTIONAL = is_optional
    admitted, body = api.session(offline=True), {"template": "base", "offline": True}
    assume(enforces_policies=None)
    assert status_and_code(response := api.post("sessions", json=body)) == (503, "runtime_unavailable")
    assert response.headers["Retry-After"]
    assume(enforces_policies=False)
    assert "does not enforce" in api.post("sessions", json=body).json()["error"]["fields"]["offline"][0]
    reconcile(admitted)
    assert "No session can be taken offline" in row_of(admitted).reason
    assert main_pods() == []


def test_an_offline_session_is_ended_once_its_network_is_found_open(api, runtime, sweep):
    offline, other = runtime.session(api, offline=True), runtime.session(api)
    runtime.output(offline, "echo mine > work")
    assume(enforces_policies=False)
    sweep()
    assert (offline["state_reason"], other["state"]) == ("operator_terminated", "running")
    assert "no longer offline" in row_of(offline).reason
    runtime.settle(offline, "stopped")
    assert final_snapshot_files(offline) == {"work": b"mine\n"}
