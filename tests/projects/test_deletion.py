"""Deleting a project or an organization, with its workloads and data."""

import pytest
from django.apps import apps

from environments.guest import bundle
from environments.runtime import current
from kimo.console.links import detail_url
from kimo.core.scheduling.controllers import registry
from kimo.ops.restore import Restore
from projects.models import Organization, Project
from projects.ops import after_restore
from tests.environments.snapshots.folders import stored_objects
from tests.support.api import expect, status_and_code
from tests.support.people import add_person, console_of
from tests.support.runtimes import run_billing, run_due, run_porter_tasks, run_queued
from tests.support.waiting import eventually, later

WEEK_S = 7 * 86400
KEPT_BY_A_DELETED_ORGANIZATION = {
    *("Project", "Member", "ApiKey", "Event", "Invoice", "Usage", "BillingInterval"),
}


def do_background_work():
    run_queued("celery"), run_due(*(name for name, each in registry.items() if each.rows is not None))
    run_porter_tasks(), run_billing()


def purge(model, pk):
    eventually(lambda: do_background_work() or model.objects.get(pk=pk).deleted_at, 90)


def tables_with(column, pk):
    """Return the names of the models that still have a row with that value in the column."""
    models = [model for model in apps.get_models() if any(each.name == column for each in model._meta.fields)]
    return {model.__name__ for model in models if model._default_manager.filter(**{column: pk})}


@pytest.fixture
def fill(runtime):
    def make(api, project):
        """Make one of everything in the project, and return the workloads."""
        place = {"template": api.template()["name"], "project": project}
        environment = runtime.settle(api.environment(**place), "active")
        session = runtime.session(api, **place)
        runtime.output(session, "head -c 999 /dev/urandom >data; echo output")
        runtime.snapshot(session)
        runtime.settle(api.volume(project=project), "available"), api.create("launch-links", **place)
        runtime.output(instance := runtime.settle(api.instance(**place), "Running"), "echo output")
        return environment, session, instance

    return make


def test_deletion_needs_an_owner_and_the_name_and_can_be_undone(api, staff, organization):
    api.create("projects", name="lab")
    environment = api.environment(project="lab")
    assert add_person(api, "ann").delete("projects/lab?confirm=lab").status_code == 403
    assert [api.delete(f"projects/lab{query}").status_code for query in ("", "?confirm=other")] == [400, 400]
    assert api.delete("projects/default?confirm=default").status_code == 409
    assert "staff keys" in api.delete(f"organizations/{organization.pk}?confirm=First").text

    assert expect(api.delete("projects/lab?confirm=lab"), 200)["delete_at"]
    assert environment["status"] == "suspended"
    assert status_and_code(api.post(f"{environment.path}:wake"))[1] == "being_deleted"
    with later(WEEK_S - 60):
        run_due("project-deletion")
        assert expect(api.post("projects/lab:undelete"), 200)["delete_at"] is None
    with later(WEEK_S + 60):
        run_due("project-deletion")
        assert environment.do("wake")["status"] == "starting"
    audited = [each["type"] for each in api.all("events", audit=True)]
    assert audited == ["project.deletion_cancelled", "project.deletion_scheduled"]


def test_a_deleted_project_leaves_nothing_and_takes_nothing_of_another(runtime, api, fill, settings):
    settings.DELETION_GRACE_S = 0
    other = runtime.session(api)
    runtime.output(other, "echo mine >data")
    snapshot, stored = runtime.snapshot(other), stored_objects()
    lab = api.create("projects", name="lab")["id"]
    key, workloads = api.with_new_key(project="lab"), fill(api, "lab")

    api.delete("projects/lab?confirm=lab")
    assert api.post("projects/lab:undelete").status_code == 409
    purge(Project, lab)

    assert not [each for workload in workloads for each in runtime.leftovers(workload.id)]
    assert not runtime.revisions(workloads[0])
    assert (stored_objects(), list(current.workloads().volumes.list())) == (stored, [])
    assert tables_with("project", lab) <= KEPT_BY_A_DELETED_ORGANIZATION
    assert (api.get("projects/lab").status_code, key.get("me").status_code) == (404, 401)
    assert runtime.output(runtime.session(api, snapshot_id=snapshot.id), "cat data") == "mine\n"
    assert api.create("projects", name="lab")["id"] != lab


def test_a_deleted_organization_leaves_its_invoices(runtime, other_org_api, staff, fill, settings):
    settings.DELETION_GRACE_S, api = 0, other_org_api
    pk, workloads = api.read("me")["organization"], fill(api, "default")
    add_person(api, "ann"), add_person(api, "bob", "owner"), api.template(pool_size=1), runtime.fill_pools(1)
    api.create("webhooks", url="http://127.0.0.1:9/", events=["invoice.paid"])
    (invoice,) = api.all("invoices")
    staff.post(f"invoices/{invoice['id']}:finalize")

    expect(api.delete(f"organizations/{pk}?confirm=second"), 200)
    purge(Organization, pk)

    assert not [each for workload in workloads for each in runtime.leftovers(workload.id)]
    # The pod that installs the guest serves all tenants.
    pods = [pod for pod in current.workloads().list() if pod.ref.owner.kind != bundle.KIND]
    assert (pods, list(stored_objects())) == ([], [])
    assert tables_with("organization", pk) <= KEPT_BY_A_DELETED_ORGANIZATION
    assert [str(each) for each in Organization.objects.get(pk=pk).members.all()] == ["bob@example.com"]
    assert (api.get("me").status_code, staff.get(f"invoices/{invoice['id']}/pdf").status_code) == (401, 200)
    assert pk not in [each["id"] for each in staff.all("organizations")]


def test_an_owner_can_read_the_last_invoice_of_a_deleted_organization(runtime, other_org_api, settings):
    settings.DELETION_GRACE_S, api = 0, other_org_api
    pk, owner = api.read("me")["organization"], add_person(api, "bob", "owner")
    runtime.output(runtime.session(api), "true")

    expect(api.delete(f"organizations/{pk}?confirm=second"), 200)
    purge(Organization, pk)

    invoice = Organization.objects.get(pk=pk).invoices.get()
    assert invoice.state != invoice.State.DRAFT
    assert console_of(owner).get(detail_url(invoice)).status_code == 200


def test_a_restored_backup_begins_the_grace_period_anew(api):
    lab = api.create("projects", name="lab")["id"]
    api.delete("projects/lab?confirm=lab")
    with later(2 * WEEK_S):
        assert [lab in note for note in after_restore(Restore())] == [True]
        run_due("project-deletion")
        assert expect(api.post("projects/lab:undelete"), 200)["delete_at"] is None
