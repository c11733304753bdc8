"""Sessions, runs, snapshots, contexts, events and invoices are tested with their kinds."""

from collections import Counter
from datetime import timedelta

from django.apps import apps
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from billing.models import Stretch
from billing.tasks import keep_books
from environments.catalog.models import LogPiece, Template
from environments.kinds.challenges.models import Instance
from environments.kinds.workspaces.models import Environment, Update
from environments.nodes.models import Node
from environments.volumes.models import Volume
from kimo.core.db import throttle
from kimo.core.models import Change, Tries
from kimo.core.storage import objects
from kimo.ops import retention
from kimo.ops.retention import RULES, UNRULED, forget_old
from tests.environments.snapshots.folders import stored_objects
from tests.support.api import expect
from tests.support.runtimes import play_porter, row_of
from tests.support.waiting import later

BY = {"reason": "By hand", "actor": "test"}
DAY_S = 86400


def census():
    return Counter({model._meta.label: model._default_manager.count() for model in apps.get_models()})


def removed_after(days):
    """How many rows of each table, leaving out traces and events."""
    before = census()
    with later(days * DAY_S):
        forget_old()
    return {
        label: n for label, n in (before - census()).items() if label not in ("core.Change", "webhooks.Event")
    }


def published(api):
    """A source and a target."""
    source, target = api.environment(), api.environment()
    Environment.objects.update(revision=1)
    source.do("publish", to=target.id)
    row_of(target).publication.move(Update.finish, **BY)
    return source, target


def test_every_table_has_a_rule_or_a_reason_to_have_none():
    listed = [*RULES, *(label for labels in UNRULED.values() for label in labels)]
    assert sorted(listed) == sorted(model._meta.label for model in apps.get_models())


def test_what_has_ended_goes_after_ninety_days_with_its_trace(api, staff, caplog):
    ended = [*published(api), volume := api.volume()]
    row_of(volume).move(Volume.finish, **BY)
    ended[0].do("login")
    for each in ended:
        each.delete()
    row_of(volume).move(Volume.vanish, **BY), keep_books()
    Environment.objects.update(revision=0, due_at=None), Volume.objects.update(due_at=None)
    node = Node(name="old", cpu=1, memory_mib=1).begin(**BY)
    node.move(Node.retire, **BY), node.amend(due_at=None)
    failed = Template.objects.get(pk=api.version(setup="true").do("cancel")["id"])
    failed.amend(due_at=None, stored_images=[{"given": "a", "pinned": "b", "sbom": "sboms/v1/a"}])
    objects.put("sboms/v1/a", b"{}")
    LogPiece.objects.create(template_id=api.template()["id"], data=b"Built")
    expect(api.post(f"templates/{LogPiece.objects.get().template_id}:deprecate"), 200)
    webhook = api.create("webhooks", url="http://127.0.0.1:9/", events=["invoice.paid"])["id"]
    api.delete(f"webhooks/{webhook}")
    key = expect(staff.post("keys", headers={"Idempotency-Key": "once"}), 201)["id"]
    staff.delete(f"keys/{key}")
    LogEntry.objects.create(user=User.objects.create(), action_flag=1)
    SessionStore().create(), throttle.take([throttle.Limit("name", 5, timedelta(minutes=15))])

    assert removed_after(0) == {}
    brief = ["core.IdempotentRequest", "core.Tries", "control.LoginLink", "sessions.Session"]
    assert removed_after(89) == dict.fromkeys(brief, 1)
    assert removed_after(91) == {"workspaces.Environment": 2} | dict.fromkeys(
        [
            *(
                "workspaces.Update",
                "volumes.Volume",
                "billing.Stretch",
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


def test_an_environment_that_was_published_to_and_deleted_under_the_first_release_goes(api):
    for environment in published(api):
        environment.delete()
    Environment.objects.update(revision=0, due_at=None, last_update=None)
    assert removed_after(91)["workspaces.Environment"] == 2


def test_what_is_live_or_unfinished_stays_however_old(api, caplog):
    source, target = published(api)
    source.delete(), Environment.objects.filter(pk=source.id).update(revision=0)
    target.do("suspend")
    api.environment().delete()  # Its workspace has yet to be removed.
    stored, unsettled = api.volume(), api.volume()
    for volume in (stored, unsettled):
        row_of(volume).move(Volume.finish, **BY)
    unsettled.delete()
    Environment.objects.update(due_at=None), Volume.objects.update(due_at=None)
    session = api.session()
    session.start("true"), api.instance(), api.version(setup="true")
    expect(api.post(f"templates/{api.template()['id']}:deprecate"), 200)
    api.create("webhooks", url="http://127.0.0.1:9/"), api.create("projects", name="undelivered")

    assert removed_after(3650) == {}
    assert [event["data"]["name"] for event in api.all("events")] == ["undelivered"]
    assert (target.states(), target["publication"]["state"]) == (["suspended"], "done")
    assert (Stretch.objects.count(), "could not be removed" in caplog.text) == (2, False)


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


def test_a_backlog_takes_several_turns_and_one_tables_trouble_stops_no_other(
    organization, monkeypatch, caplog
):
    monkeypatch.setattr(retention, "BATCH", 2), monkeypatch.setattr(retention, "BATCHES_IN_A_TURN", 2)
    rules = {"core.Email": retention.Rule(lambda _: 1 / 0), "core.Tries": RULES["core.Tries"]}
    monkeypatch.setattr(retention, "RULES", rules)
    Tries.objects.bulk_create(Tries(digest=str(n), used=1, lapses_at=timezone.now()) for n in range(9))
    forget_old()
    assert (Tries.objects.count(), "core.Email could not be removed" in caplog.text) == (5, True)
    play_porter()
    assert Tries.objects.count() == 0
