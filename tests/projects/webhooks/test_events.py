import pytest

from environments.kinds.workspaces.models import Environment
from kimo.core.models import Change
from kimo.ops.retention import delete_old
from projects.webhooks.models import Attempt, Delivery, Event
from tests.support.api import expect, status_and_code
from tests.support.waiting import later, run_concurrently

DAY_S = 86400


def test_every_recorded_change_of_every_kind_is_an_event(api, staff, hook):
    hook(["*"])
    source, target = api.environment(), api.environment(name="production")
    Environment.objects.update(revision=1)
    source.do("publish", to="production"), target.delete()
    api.instance().delete()
    staff.post("projects/default:disable")
    events = api.all("events", limit=1000)[::-1]
    changes = Change.objects.exclude(kind="delivery").order_by("id")
    assert [(each["type"], each["data"]["id"]) for each in events] == [
        (f"{change.kind}.{change.target.lower()}", change.subject) for change in changes
    ]
    kinds = {
        "invoice",
        "project",
        "webhook",
        "template",
        "environment",
        "publication",
        "instance",
        "snapshot",
    }
    assert {each["type"].partition(".")[0] for each in events} == kinds
    assert Delivery.objects.count() == len(events) - 3, (
        "All events but the creation of the first project, the first draft and the webhook itself"
    )


def test_an_event_holds_the_objects_data_at_the_time_of_the_change(api):
    instance = api.instance(team="Équipe")
    instance.delete()
    deleted, creating, pending = api.all("events", subject=instance.id)
    assert pending["sequence"] < creating["sequence"] < deleted["sequence"]
    assert [each["timestamp"] for each in (pending, creating, deleted)] == [
        each["at"] for each in instance.trace()
    ]
    expected = {"id": instance.id, "team": "Équipe", "phase": "Creating", "previous_state": "Pending"}
    assert expected.items() <= creating["data"].items()
    assert api.read(f"events/{creating['id']}") == creating
    assert api.all("events", type="Instance.*ing") == [creating, pending]
    assert api.all("events", since=deleted["timestamp"]) == [deleted]


def test_a_transition_is_rolled_back_if_its_event_cannot_be_saved(api, monkeypatch):
    row = Environment.objects.get(pk=api.environment().id)
    monkeypatch.setattr(Event, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        row.transition_to(Environment.suspend, reason="", actor="test")
    assert Environment.objects.get().state == "starting"


def test_tenants_and_project_keys_see_only_their_own(api, staff, other_org_api, hook, send_due):
    ours = hook(["*"])
    project = api.create("projects", name="finals")
    other_org_api.create("projects", name="theirs"), send_due()
    assert [request.event["data"]["name"] for request in ours.requests] == ["finals"]
    (event,), (delivery,) = api.all("events", project="finals"), ours.deliveries()
    for path in (
        f"events/{event['id']}",
        ours.path,
        f"{ours.path}/deliveries",
        f"deliveries/{delivery['id']}",
    ):
        assert status_and_code(other_org_api.get(path)) == (404, "not_found")
    theirs = other_org_api.all("events")[0]["id"]
    assert status_and_code(other_org_api.post(f"events/{theirs}:replay", json={"webhook": ours.id})) == (
        404,
        "not_found",
    )
    assert other_org_api.post("webhooks", json={"url": ours.url, "project": project["id"]}).status_code == 404
    finals = staff.with_new_key(project="finals")
    assert finals.all("events") == [event]
    for response in (finals.get("webhooks"), finals.post(f"events/{event['id']}:replay")):
        assert status_and_code(response) == (403, "forbidden")


def test_a_webhook_gets_only_what_it_asks_for(api, hook, send_due):
    api.create("projects", name="finals")
    ended, finals = hook(["*.deleted", "instance.failed"]), hook(["instance.*"])
    expect(api.patch(finals.path, json={"project": "finals"}), 200)
    api.instance().delete(), api.instance(project="finals"), send_due()
    assert (ended.types(), finals.types()) == (
        ["instance.deleted"],
        ["instance.pending", "instance.creating"],
    )


def test_a_replay_is_a_new_delivery_with_the_same_id_for_thirty_days(api, hook, send_due):
    server = hook()
    api.create("projects", name="a"), send_due()
    event = server.requests[0].event
    with later(29 * DAY_S):
        (again,) = expect(api.post(f"events/{event['id']}:replay"), 200)["deliveries"]
        send_due()
        assert server.requests[1].verify(server.secret) == event
    assert [request.headers["webhook-id"] for request in server.requests] == [event["id"]] * 2
    assert server.deliveries()[0]["id"] == again["id"] != server.deliveries()[1]["id"]
    with later(30 * DAY_S + 60):
        assert "30 days" in expect(api.post(f"events/{event['id']}:replay"), 409)["error"]["message"]


def test_old_events_are_deleted_unless_a_delivery_is_pending(api, hook, send_due):
    hook()
    api.create("projects", name="sent"), send_due(), api.create("projects", name="waiting")
    with later(29 * DAY_S):
        api.create("projects", name="young")
    with later(31 * DAY_S):
        delete_old()
    assert [event["data"]["name"] for event in api.all("events")] == ["young", "waiting"]
    assert (Attempt.objects.count(), Change.objects.filter(kind="delivery").count()) == (0, 2)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"url": "scoreboard.example/hook"}, "begins with https://"),
        ({"url": "ftp://scoreboard.example"}, "begins with https://"),
        ({"url": "https://scoreboard.example:99999"}, "begins with https://"),
        ({"url": "https://[nonsense/"}, "begins with https://"),
        ({"url": "https://a..b/"}, "begins with https://"),
        ({"url": "https://scoreboard.example/\r\nX: 1"}, "no spaces"),
        ({"url": "https://user:password@scoreboard.example"}, "a user or a password"),
        ({"url": "http://127.0.0.2/"}, "KIMO_WEBHOOK_ALLOWED_NETWORKS"),
        ({"events": ["instance"]}, "such as instance.expired"),
        ({"events": ["instances.*"]}, "Did you mean instance.*?"),
        ({"events": ["instance.runing"]}, "Did you mean instance.running?"),
        ({"events": []}, "at least 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_webhook_names_its_cause(api, body, cause):
    response = api.post("webhooks", json={"url": "https://scoreboard.example", **body})
    assert cause in expect(response, 400)["error"]["message"]


def test_an_idempotent_repeat_with_wait_still_shows_the_secret(api):
    request = {"json": {"url": "https://scoreboard.example"}, "headers": {"Idempotency-Key": "1"}}
    first, again = (expect(api.post("webhooks?wait=5", **request), 201) for _ in range(2))
    assert first["secret"] == again["secret"]


def test_event_patterns_are_normalized(api):
    made = api.create("webhooks", url=" HTTPS://scoreboard.example ", events="Instance.*, *.failed")
    assert made["events"] == ["instance.*", "*.failed"]


def test_an_organization_has_twenty_webhooks_at_most(api):
    answers = run_concurrently(
        *[lambda: api.post("webhooks", json={"url": "https://scoreboard.example"})] * 22
    )
    assert sorted(answer.status_code for answer in answers) == [201] * 20 + [429] * 2
    api.delete(f"webhooks/{api.all('webhooks')[0]['id']}")
    api.create("webhooks", url="https://scoreboard.example")
