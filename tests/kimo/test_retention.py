"""Retention rules. Sessions, runs, snapshots, contexts, events and invoices have their own tests."""

from collections import Counter
from datetime import timedelta

from django.apps import apps
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from billing.models import BillingInterval
from environments.catalog.models import LogPiece, Template
from environments.kinds.challenges.models import Instance
from environments.kinds.workspaces.models import Environment, Update
from environments.nodes.models import Node
from environments.volumes.models import Volume
from kimo.core.db import throttle
from kimo.core.models import Change, Email, ThrottleCounter
from kimo.core.storage import objects
from kimo.ops import retention
from kimo.ops.retention import delete_old
from tests.environments.snapshots.folders import stored_objects
from tests.support.api import expect
from tests.support.runtimes import row_of, run_billing, run_porter_tasks
from tests.support.waiting import later

BY = {"reason": "By hand", "actor": "test"}
DAY_S = 86400
# These tables have no retention rule. They are grouped by the reason.
EXEMPT_TABLES = {
    "Billing records are kept forever, so that each line of an invoice leads back to its usage": (
        *("billing.Invoice", "billing.Line", "billing.Usage", "billing.Spend", "billing.Credit"),
        *("billing.Price", "billing.CreditNote", "payments.Charge"),
    ),
    "A team's name and flags are theirs for good": ("challenges.Seat", "challenges.OldFlag"),
    "Its rows go with what they belong to": (
        *("webhooks.Attempt", "catalog.Finding", "snapshots.Block", "snapshots.Use", "snapshots.Hold"),
        *("pools.Pool", "pools.Spare", "ctfd.Launch", "e2b.TagAssignment", "projects.Ownership"),
        "egress.EgressRefusal",
    ),
    "A message goes when it has been sent or given up": ("core.Email",),
    "It grows with tenants and their teams, and not with time": (
        *("projects.Organization", "projects.Project", "projects.Member", "auth.User", "auth.Group"),
        *("payments.Customer", "ctfd.Challenge", "core.Counter", "runs.RunOutputTotal"),
        *("workspaces.LaunchLink", "sso.SignInRule", "mfa.Authenticator", "socialaccount.SocialAccount"),
    ),
    "Kimo uses django-allauth without it": (
        *(
            "account.EmailAddress",
            "account.EmailConfirmation",
            "socialaccount.SocialApp",
            "socialaccount.SocialToken",
        ),
    ),
    "It does not grow": (
        "core.Installation",
        "core.ClusterTest",
        "auth.Permission",
        "contenttypes.ContentType",
    ),
}


def row_counts():
    return Counter({model._meta.label: model._default_manager.count() for model in apps.get_models()})


def removed_after(days):
    """Run retention `days` later, and return the count of deleted rows by table, except traces and events."""
    before = row_counts()
    with later(days * DAY_S):
        delete_old()
    return {
        label: n
        for label, n in (before - row_counts()).items()
        if label not in ("core.Change", "webhooks.Event")
    }


def publish_environment(api):
    """Publish one new environment to another, and return the source and the target."""
    source, target = api.environment(), api.environment()
    Environment.objects.update(revision=1)
    source.do("publish", to=target.id)
    row_of(target).publication.transition_to(Update.finish, **BY)
    return source, target


def test_every_table_has_a_retention_rule_or_a_stated_exemption():
    listed = [
        *{rule.model._meta.label for rule in retention.all_rules()},
        *(label for labels in EXEMPT_TABLES.values() for label in labels),
    ]
    assert sorted(listed) == sorted(model._meta.label for model in apps.get_models())


def test_ended_objects_are_deleted_with_their_traces_after_ninety_days(api, staff, caplog):
    ended = [*publish_environment(api), volume := api.volume()]
    row_of(volume).transition_to(Volume.finish, **BY)
    ended[0].do("login")
    for each in ended:
        each.delete()
    row_of(volume).transition_to(Volume.mark_deleted, **BY), run_billing()
    Environment.objects.update(revision=0, due_at=None), Volume.objects.update(due_at=None)
    node = Node(name="old", cpu=1, memory_mib=1).save_new(**BY)
    node.transition_to(Node.retire, **BY), node.update_if_current(due_at=None)
    failed = Template.objects.get(pk=api.version(setup="true").do("cancel")["id"])
    failed.update_if_current(due_at=None, stored_images=[{"given": "a", "pinned": "b", "sbom": "sboms/v1/a"}])
    objects.put("sboms/v1/a", b"{}")
    LogPiece.objects.create(template_id=api.template()["id"], data=b"Built")
    expect(api.post(f"templates/{LogPiece.objects.get().template_id}:deprecate"), 200)
    webhook = api.create("webhooks", url="http://127.0.0.1:9/", events=["invoice.paid"])["id"]
    api.delete(f"webhooks/{webhook}")
    key = expect(staff.post("keys", headers={"Idempotency-Key": "once"}), 201)["id"]
    staff.delete(f"keys/{key}")
    LogEntry.objects.create(user=User.objects.create(), action_flag=1)
    SessionStore().create(), throttle.count_attempt([throttle.Limit("name", 5, timedelta(minutes=15))])

    assert removed_after(0) == {}
    short_lived = ["core.IdempotentRequest", "core.ThrottleCounter", "sessions.Session"]
    short_lived += ["control.LoginLink", "control.WorkloadLogin"]
    assert removed_after(89) == dict.fromkeys(short_lived, 1)
    assert removed_after(91) == {"workspaces.Environment": 2} | dict.fromkeys(
        [
            *(
                "workspaces.Update",
                "volumes.Volume",
                "billing.BillingInterval",
                "nodes.Node",
                "catalog.Template",
            ),
            *("catalog.LogPiece", "webhooks.Webhook", "projects.ApiKey", "admin.LogEntry"),
        ],
        1,
    )
    assert set(Change.objects.values_list("kind", flat=True)) <= {
        "project",
        "template",
        "invoice",
        "snapshot",
    }
    assert not Change.objects.filter(subject=failed.pk).exists()
    assert (stored_objects("sboms"), "could not be removed" in caplog.text) == ({}, False)


def test_a_publication_target_deleted_under_the_first_release_is_removed(api):
    for environment in publish_environment(api):
        environment.delete()
    Environment.objects.update(revision=0, due_at=None, last_update=None)
    assert removed_after(91)["workspaces.Environment"] == 2


def test_live_or_unfinished_objects_are_kept_however_old(api, caplog):
    source, target = publish_environment(api)
    source.delete(), Environment.objects.filter(pk=source.id).update(revision=0)
    target.do("suspend")
    api.environment().delete()  # Its workspace has yet to be removed.
    stored, unsettled = api.volume(), api.volume()
    for volume in (stored, unsettled):
        row_of(volume).transition_to(Volume.finish, **BY)
    unsettled.delete()
    Environment.objects.update(due_at=None), Volume.objects.update(due_at=None)
    session = api.session()
    session.start("true"), api.instance(), api.version(setup="true")
    expect(api.post(f"templates/{api.template()['id']}:deprecate"), 200)
    api.create("webhooks", url="http://127.0.0.1:9/"), api.create("projects", name="undelivered")

    assert removed_after(3650) == {}
    assert [event["data"]["name"] for event in api.all("events")] == ["undelivered"]
    assert (target.states(), target["publication"]["state"]) == (["suspended"], "done")
    assert (BillingInterval.objects.count(), "could not be removed" in caplog.text) == (2, False)


def test_a_flag_outlasts_its_instance_and_a_name_still_means_the_newest(api):
    template, flags = api.template()["name"], []
    for _ in range(2):
        instance = api.instance(template=template)
        flags.append(row_of(instance).flag), instance.delete()
    Instance.objects.update(due_at=None)

    assert removed_after(91) == {"challenges.Instance": 1}
    assert api.read(f"instances/{instance['name']}")["id"] == instance.id
    for flag in flags:
        own, other = (
            expect(api.post("/flags:check", json={"template": template, "team": team, "flag": flag}), 200)
            for team in ("alpha", "beta")
        )
        assert (own["correct"], other["correct"], other["shared_from"]) == (True, False, "alpha")


def test_a_backlog_takes_several_runs_and_an_error_in_one_table_stops_no_other(
    organization, monkeypatch, caplog
):
    monkeypatch.setattr(retention, "BATCH", 2), monkeypatch.setattr(retention, "MAX_BATCHES", 2)
    rules = [
        retention.Rule(Email, lambda _: 1 / 0),
        *(r for r in retention.all_rules() if r.model is ThrottleCounter),
    ]
    monkeypatch.setattr(retention, "all_rules", lambda: rules)
    ThrottleCounter.objects.bulk_create(
        ThrottleCounter(digest=str(n), used=1, lapses_at=timezone.now()) for n in range(9)
    )
    delete_old()
    assert (ThrottleCounter.objects.count(), "rows of core.Email failed" in caplog.text) == (5, True)
    run_porter_tasks()
    assert ThrottleCounter.objects.count() == 0
