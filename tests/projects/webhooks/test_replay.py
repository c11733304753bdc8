"""Replaying events, and finding those that a webhook has missed."""

from projects.webhooks import lifecycle
from projects.webhooks.models import Delivery, Event, Webhook
from tests.support.api import expect
from tests.support.waiting import later, run_concurrently


def missed_names(server):
    events = lifecycle.find_missed(Webhook.objects.get(pk=server.id)).order_by("sequence")
    return [event.data["name"] for event in events]


def test_a_pending_delivery_is_sent_once_however_often_it_is_replayed(api, hook, send_due):
    server = hook(status=500)
    api.create("projects", name="a"), send_due()
    (pending,), server.status = server.deliveries(), 200
    path = f"events/{server.requests[0].event['id']}:replay"
    assert [each["id"] for each in expect(api.post(path), 200)["deliveries"]] == [pending["id"]]
    send_due()
    assert [each["state"] for each in server.deliveries()] == ["succeeded"]
    with later(3600):
        send_due()
    assert len(server.requests) == 2

    run_concurrently(*[lambda: expect(api.post(path), 200)] * 4)
    assert [each["state"] for each in server.deliveries()] == ["pending", "succeeded"]


def test_a_replay_that_no_webhook_wants_queues_nothing(api, hook):
    hook(["session.*"])
    event = Event.objects.filter(subject=api.create("projects", name="a")["id"]).first()
    assert lifecycle.replay_event(event, actor="test") == []


def test_missed_events_are_those_that_failed_or_came_while_it_was_disabled(api, hook, send_due, monkeypatch):
    api.create("projects", name="before")
    server = hook(["proj*.enabled"])
    api.create("projects", name="received"), send_due()
    api.create("projects", name="failed"), api.post(f"{server.path}:disable"), send_due()
    api.create("projects", name="while-off"), api.template()
    assert missed_names(server) == ["failed", "while-off"]
    api.post(f"{server.path}:enable"), api.create("projects", name="pending")
    assert missed_names(server) == ["failed", "while-off"]

    monkeypatch.setattr(lifecycle, "MAX_REPLAYED", 1)
    answers = [expect(api.post(f"{server.path}:replay"), 200) for _ in range(3)]
    assert [(each["replayed"], each["more"]) for each in answers] == [(1, True), (1, False), (0, False)]
    assert Delivery.objects.filter(state="pending").count() == 3
    assert expect(api.post(f"{server.path}:replay", json={"since": 0}), 200)["replayed"] == 1
